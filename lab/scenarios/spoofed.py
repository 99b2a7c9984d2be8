"""Spoofed, distributed and reflected floods, as the victim's network sees them. These are written, never sent."""

from collections.abc import Callable
from itertools import accumulate

from lab.scenario import CaptureSpec, ScenarioRandom, family
from lab.synthetic import ACK, FIN, GRE, PSH, RST, SYN, URG, SyntheticFlood

# For each service: its port, and a function that draws the datagram sizes of one response.
AMPLIFIERS: dict[str, tuple[int, Callable[[ScenarioRandom], list[int]]]] = {
    "DNS": (53, lambda rng: [rng.randint(2800, 4096)]),
    "NTP": (123, lambda rng: [440] * rng.log_uniform_int(1, 100)),
    "SSDP": (1900, lambda rng: [rng.randint(240, 360) for _ in range(rng.randint(3, 12))]),
    "memcached": (11211, lambda rng: [1400] * rng.log_uniform_int(10, 200)),
    "CLDAP": (389, lambda rng: [rng.randint(1400, 3100)]),
    "SNMP": (161, lambda rng: [rng.log_uniform_int(200, 6000)]),
    "chargen": (19, lambda rng: [rng.log_uniform_int(200, 5000)]),
    "WS-Discovery": (3702, lambda rng: [rng.randint(700, 1400)]),
    "small DNS": (53, lambda rng: [rng.log_uniform_int(100, 1232)]),
    "portmap": (111, lambda rng: [rng.randint(140, 1100)]),
    "CoAP": (5683, lambda rng: [rng.randint(150, 700)]),
    "OpenVPN": (1194, lambda rng: [26, 14, 14, 14]),
}
ANY_PORT = range(1024, 65536)
RESPONSE_DELAY_SECONDS = 1e-4  # of the victim


def _generate_senders(flood: SyntheticFlood) -> list[bytes]:
    """Return a botnet's addresses, or enough spoofed ones that nearly every packet has a new source."""
    return flood.generate_sources(
        5 * flood.packet_count if flood.rng.bernoulli(0.65) else flood.rng.log_uniform_int(10, 1000)
    )


def _write_tcp_flood(flood: SyntheticFlood, name: str, flags: int, response: int, payload: int) -> CaptureSpec:
    rng = flood.rng
    senders, port = _generate_senders(flood), rng.choose_port(80, 443, 22, 53)
    target_ports = rng.choose([port], [port], [port], ANY_PORT)
    source_ports = rng.choose(ANY_PORT, ANY_PORT, ANY_PORT, [rng.choice(ANY_PORT)])
    windows = rng.choose([0], [512], [8192], [64240], [65535], range(65536))
    options, response_probability = rng.choose(0, 0, 12, 20), rng.choose(0, 0, 0.2, 1) if response else 0
    for timestamp in flood.generate_arrival_times(1 + response_probability):
        source, ports = rng.choice(senders), (rng.choice(source_ports), rng.choice(target_ports))
        flood.add_tcp(timestamp, source, flood.victim, ports, flags, rng.choice(windows), options, payload)
        if rng.bernoulli(response_probability):
            flood.add_tcp(
                timestamp + RESPONSE_DELAY_SECONDS,
                flood.victim,
                source,
                ports[::-1],
                response,
                64240 if response & SYN else 0,
            )
    return flood.build_spec(
        f"{name} flood from up to {len(senders)} addresses, {response_probability:.0%} answered", sources=9
    )


@family("ddos", 5)
def spoofed_syn(flood: SyntheticFlood) -> CaptureSpec:
    return _write_tcp_flood(
        flood, "SYN", SYN, flood.rng.choose(SYN | ACK, SYN | ACK, RST | ACK), flood.rng.choose(0, 0, 0, 900)
    )


@family("ddos", 4)
def spoofed_flags(flood: SyntheticFlood) -> CaptureSpec:
    variants = (
        ("ACK", ACK, RST, 0),
        ("RST", RST, 0, 0),
        ("PSH-ACK", PSH | ACK, RST, 512),
        ("Xmas", FIN | PSH | URG, 0, 0),
    )
    return _write_tcp_flood(flood, *flood.rng.round_robin(*variants))


@family("ddos", 4)
def spoofed_udp(flood: SyntheticFlood) -> CaptureSpec:
    rng = flood.rng
    senders, target_ports = _generate_senders(flood), rng.choose([rng.choose_port(53, 80, 443)], ANY_PORT)
    sizes = rng.round_robin([512], range(20, 1400), [0], [4000])
    for timestamp in flood.generate_arrival_times(1 + sizes[0] // 1480):
        ports = rng.choice(ANY_PORT), rng.choice(target_ports)
        flood.add_udp(timestamp, rng.choice(senders), flood.victim, ports, rng.choice(sizes))
    return flood.build_spec(f"UDP flood of {len(target_ports)} ports from up to {len(senders)} addresses", sources=9)


@family("ddos", 3)
def spoofed_portless(flood: SyntheticFlood) -> CaptureSpec:
    """Echo requests, the echo replies of a smurf attack, and GRE."""
    flood_type, senders, size = (
        flood.rng.round_robin("ping", "smurf", "GRE"),
        _generate_senders(flood),
        flood.rng.choose(0, 56, 512, 1400),
    )
    for timestamp in flood.generate_arrival_times():
        source = flood.rng.choice(senders)
        if flood_type == "GRE":
            flood.add_ip(timestamp, source, flood.victim, GRE, b"\0\0\x08\0", size)
        else:
            flood.add_icmp_echo(timestamp, source, flood.victim, size, reply=flood_type == "smurf")
    return flood.build_spec(f"{flood_type} flood from up to {len(senders)} addresses", sources=9)


@family("ddos", 3)
def synack_reflection(flood: SyntheticFlood) -> CaptureSpec:
    rng = flood.rng
    reflectors = [
        (address, rng.choose(80, 80, 443, 443, 22, 179), rng.choose(14600, 29200, 65535), rng.choose(4, 4, 12, 20))
        for address in flood.generate_sources(rng.log_uniform_int(50, 8000))
    ]
    target_ports, response_probability = (
        rng.round_robin(ANY_PORT, [rng.choose_port(80)], ANY_PORT),
        rng.round_robin(0, 0, 1),
    )
    for timestamp in flood.generate_arrival_times(1 + response_probability):
        source, port, window, options = rng.choice(reflectors)
        ports = port, rng.choice(target_ports)
        flood.add_tcp(timestamp, source, flood.victim, ports, SYN | ACK, window, options)
        if response_probability:
            flood.add_tcp(timestamp + RESPONSE_DELAY_SECONDS, flood.victim, source, ports[::-1], RST, 0)
    return flood.build_spec(f"SYN-ACK reflection off {len(reflectors)} servers", sources=40)


@family("ddos", 15)
def amplification(flood: SyntheticFlood) -> CaptureSpec:
    """Each service in turn, then mixtures."""
    rng = flood.rng
    names = rng.round_robin(*([name] for name in AMPLIFIERS), *(rng.sample(list(AMPLIFIERS), n) for n in (2, 3, 4)))
    reflectors = []
    for address in flood.generate_sources(rng.log_uniform_int(8, 4000)):
        port, response = AMPLIFIERS[rng.choice(names)]
        behind_nat = rng.bernoulli(0.05)
        reflectors.append((address, rng.choice(ANY_PORT) if behind_nat else port, response(rng)))
    weights = [rng.lognormvariate(0, 1) for _ in reflectors]  # a few reflectors send most
    packets = [sum(1 + size // 1480 for size in sizes) for _, _, sizes in reflectors]
    mean_packets = sum(weight * count for weight, count in zip(weights, packets, strict=True)) / sum(weights)
    cumulative = list(accumulate(weights))
    target_ports, unreachable_probability = rng.choose([rng.choose_port(80, 443)], ANY_PORT), rng.choose(0, 0, 0.02)
    for timestamp in flood.generate_arrival_times(mean_packets):
        [(source, port, sizes)] = rng.choices(reflectors, cum_weights=cumulative)
        ports = port, rng.choice(target_ports)
        for index, size in enumerate(sizes):
            flood.add_udp(timestamp + index * 5e-5, source, flood.victim, ports, size)
        if rng.bernoulli(unreachable_probability):
            flood.add_port_unreachable(timestamp + RESPONSE_DELAY_SECONDS, flood.victim, source, sizes[0])
    description = f"{' and '.join(names)} amplification off {len(reflectors)} reflectors, at {len(target_ports)} ports"
    return flood.build_spec(description, sources=5)


@family("ddos", 4)
def random_port_flood(flood: SyntheticFlood) -> CaptureSpec:
    """One sender draws a port for each packet, so ports repeat. A scan visits each once."""
    rng = flood.rng
    [source], is_tcp, size = flood.generate_sources(1), rng.round_robin(True, False), rng.choose(64, 512, 1024)
    source_ports, target_ports = rng.choose(ANY_PORT, [rng.choice(ANY_PORT)]), range(1, rng.choose(1024, 65536, 65536))
    window, response_probability = rng.choose(512, 8192, 65535), is_tcp and rng.bernoulli(0.5)
    for timestamp in flood.generate_arrival_times(1 + response_probability):
        ports = rng.choice(source_ports), rng.choice(target_ports)
        if is_tcp:
            flood.add_tcp(timestamp, source, flood.victim, ports, SYN, window)
        else:
            flood.add_udp(timestamp, source, flood.victim, ports, size)
        if response_probability:
            flood.add_tcp(timestamp + RESPONSE_DELAY_SECONDS, flood.victim, source, ports[::-1], RST | ACK, 0)
    return flood.build_spec(f"{'SYN' if is_tcp else 'UDP'} flood from one address at random ports", ports=300)
