"""Fixed thresholds on either side of the classifier: the minimum size of an attack, and the size that proves one."""

from common.detection.aggregate import counters as c
from common.detection.aggregate.counters import BRUTEFORCE, DDOS, DOS, PORTSCAN, estimate_distinct_count
from common.detection.aggregate.keys import BY_DST, BY_SRC, BY_SRC_SERVICE
from common.jit.decorators import jit_function
from common.packets.records import Record

NO_CLASS = -1

# Below these, an aggregate is not an attack of the class, whatever the classifier predicts.
_MIN_PROBED_COUNT = 15  # ports, or hosts that share subnets
_MIN_SCATTERED_HOST_COUNT = 40  # benign devices try a few dozen time servers and cloud hosts
_MIN_FLOOD_PACKETS = 200  # in a burst
_MIN_DOS_CONNECTIONS = 20
_MIN_REQUEST_PACKETS = 600  # in a burst, over persistent connections
_MIN_LOGIN_CONNECTIONS = 5
_MIN_LOG_EXCHANGES = 1.9  # 3 exchanges, as log₂(1 + count): on an unknown port, the only sign of a login

# Above these, it is an attack if the aggregate has little other traffic.
_CONCLUSIVE_PROBED_COUNT = 150  # TCP ports or hosts that reject or do not respond
_CONCLUSIVE_FLOOD_PACKETS = 3000  # SYN or ICMP, in a burst
_CONCLUSIVE_SINGLE_FLOW_PACKETS = 1000  # in a burst


@jit_function
def get_eligible_classes(aggregate: Record, key_type: int) -> int:
    """Return a bit mask of the attack classes that `key_type` can detect and `aggregate` is large enough for."""
    counts, eligible = aggregate.counts, 0
    if key_type == BY_SRC and counts[c.PROBES] >= 1:
        port_count = estimate_distinct_count(aggregate, c.PROBED_PORTS)
        host_count = estimate_distinct_count(aggregate, c.PROBED_PEERS)
        is_clustered = host_count >= 3 * estimate_distinct_count(aggregate, c.PROBED_SUBNETS)
        min_host_count = _MIN_PROBED_COUNT if is_clustered else _MIN_SCATTERED_HOST_COUNT
        eligible |= (port_count >= _MIN_PROBED_COUNT or host_count >= min_host_count) << PORTSCAN
    if key_type != BY_SRC_SERVICE:
        eligible |= (counts[c.BURST_NOT_ESTABLISHED_PACKETS] >= _MIN_FLOOD_PACKETS) << DDOS
    if key_type != BY_SRC:
        long_lived_count = min(counts[c.LONG_LIVED], estimate_distinct_count(aggregate, c.OPEN_CONNECTIONS))
        connection_count = max(counts[c.CONNECTIONS], counts[c.SESSIONS], long_lived_count)
        is_high_rate = counts[c.BURST_PACKETS] - counts[c.BURST_NOT_ESTABLISHED_PACKETS] >= _MIN_REQUEST_PACKETS
        eligible |= (connection_count >= _MIN_DOS_CONNECTIONS or (is_high_rate and connection_count >= 3)) << DOS
        is_known_port = 2 * (counts[c.SHELL_FLOWS] + counts[c.LOGIN_FLOWS] + counts[c.WEB_FLOWS]) > counts[c.FLOWS]
        is_interactive = counts[c.SESSION_EXCHANGES] >= _MIN_LOG_EXCHANGES * max(counts[c.SESSIONS], 1)
        may_be_logins = connection_count >= _MIN_LOGIN_CONNECTIONS and (is_known_port or is_interactive)
        eligible |= (key_type != BY_DST and may_be_logins) << BRUTEFORCE
    return eligible


@jit_function
def match_threshold_rules(aggregate: Record, key_type: int) -> int:
    """Return the class whose conclusive thresholds `aggregate` exceeds, or NO_CLASS.

    The classifier can miss an obvious attack in a region where it had no training examples.
    """
    counts = aggregate.counts
    if key_type == BY_DST:
        flood_packets = counts[c.BURST_SYN_PACKETS] + counts[c.BURST_ICMP_PACKETS]
        is_flood = flood_packets >= max(_CONCLUSIVE_FLOOD_PACKETS, counts[c.BURST_PACKETS] / 2)
        is_single_flow_flood = counts[c.BURST_SINGLE_FLOW_FLOOD_PACKETS] >= _CONCLUSIVE_SINGLE_FLOW_PACKETS
        return DDOS if is_flood or is_single_flow_flood else NO_CLASS
    failed_flows = counts[c.NO_RESPONSE_FLOWS] + counts[c.REJECTED_FLOWS]
    failed_probes = min(counts[c.PROBES], counts[c.TCP_FLOWS], failed_flows)
    if key_type == BY_SRC and failed_probes >= max(_CONCLUSIVE_PROBED_COUNT, counts[c.FLOWS] * 0.8):
        port_count = estimate_distinct_count(aggregate, c.PROBED_PORTS)
        host_count = estimate_distinct_count(aggregate, c.PROBED_PEERS)
        is_vertical = port_count >= max(_CONCLUSIVE_PROBED_COUNT, 5 * host_count)
        is_horizontal = host_count >= max(_CONCLUSIVE_PROBED_COUNT, 5 * port_count)
        return PORTSCAN if is_vertical or is_horizontal else NO_CLASS
    return NO_CLASS
