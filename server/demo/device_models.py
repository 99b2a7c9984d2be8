"""Traffic models for an airport's devices and for data exfiltration. The output is deterministic for a seed."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from server.demo.pcap_generator import DatagramSession, Host, PcapGenerator, TcpSession, TcpStackProfile

LINUX_STACK = TcpStackProfile(
    window=64240, syn_option_bytes=20, option_bytes=12, max_segment_bytes=1448, response_delay_seconds=0.00008
)
OLD_LINUX_STACK = TcpStackProfile(
    window=29200, syn_option_bytes=20, option_bytes=12, max_segment_bytes=1448, response_delay_seconds=0.0004
)
WINDOWS_STACK = TcpStackProfile(
    window=65535, syn_option_bytes=12, option_bytes=0, max_segment_bytes=1460, response_delay_seconds=0.0002
)
MICROCONTROLLER_STACK = TcpStackProfile(
    window=5744, syn_option_bytes=4, option_bytes=0, max_segment_bytes=1436, response_delay_seconds=0.003
)

EXTERNAL_PREFIXES = ("192.0.2", "198.51.100", "203.0.113")  # reserved for documentation (RFC 5737)


class SimulatedNetwork:
    """The network 10.`subnet_octet`.0.0/16, with its servers and the external hosts that it uses."""

    def __init__(self, subnet_octet: int, pcap_generator: PcapGenerator) -> None:
        self.subnet_octet, self.pcap_generator, self.rng = subnet_octet, pcap_generator, pcap_generator.rng
        self.servers = [Host(f"10.{subnet_octet}.0.{last_octet}", LINUX_STACK) for last_octet in range(10, 16)]
        self.cloud_hosts = [self.create_external_host() for _ in range(6)]
        self._unused_host_numbers = iter(self.rng.sample(range(250, 2000), 1000))

    def create_device(self, *stacks: TcpStackProfile) -> Host:
        third_octet, last_octet = divmod(next(self._unused_host_numbers), 250)
        return Host(
            f"10.{self.subnet_octet}.{third_octet}.{last_octet + 2}",
            self.rng.choice(stacks),
            self.sample_log_uniform(0.0002, 0.004),
        )

    def create_external_host(self) -> Host:
        address = f"{self.rng.choice(EXTERNAL_PREFIXES)}.{self.rng.randrange(1, 255)}"
        return Host(address, LINUX_STACK, self.sample_log_uniform(0.008, 0.09))

    def sample_log_uniform(self, low: float, high: float) -> float:
        """Return a value between `low` and `high` whose logarithm is uniformly distributed."""
        return low * (high / low) ** self.rng.random()

    def sample_log_uniform_int(self, low: int, high: int) -> int:
        return round(self.sample_log_uniform(low, high))

    def generate_event_times(self, period_seconds: float, jitter: float = 0.02) -> Iterator[float]:
        """Yield offsets in seconds, at log-normal intervals with median `period_seconds` and shape `jitter`."""
        offset = self.rng.uniform(0, period_seconds)
        while offset < self.pcap_generator.duration_seconds:
            yield offset
            offset += period_seconds * self.rng.lognormvariate(0, jitter)

    def open_tcp_connection(self, offset_seconds: float, client: Host, server: Host, port: int) -> TcpSession:
        return TcpSession(self.pcap_generator, offset_seconds, client, server, port)

    def open_datagram_session(self, offset_seconds: float, client: Host, server: Host, port: int) -> DatagramSession:
        return DatagramSession(self.pcap_generator, offset_seconds, client, server, port)


def simulate_sensor(network: SimulatedNetwork) -> Host:
    """A sensor that periodically reports a reading over MQTT or CoAP."""
    device, uses_mqtt = network.create_device(MICROCONTROLLER_STACK), network.rng.random() < 0.6
    for offset in network.generate_event_times(network.sample_log_uniform(30, 120)):
        if uses_mqtt:
            session = network.open_tcp_connection(offset, device, network.servers[0], 1883)
            session.exchange_messages(network.sample_log_uniform_int(40, 70), 4)
            session.exchange_messages(network.sample_log_uniform_int(50, 220), 4)
            session.exchange_messages(2)
            session.close()
        else:
            network.open_datagram_session(offset, device, network.servers[0], 5683).exchange_messages(
                network.sample_log_uniform_int(30, 110), network.sample_log_uniform_int(6, 20)
            )
    return device


def simulate_conveyor(network: SimulatedNetwork) -> Host:
    """A controller that is polled over one long-lived Modbus connection."""
    device, response_bytes = network.create_device(MICROCONTROLLER_STACK), network.sample_log_uniform_int(11, 120)
    session = network.open_tcp_connection(0, network.servers[1], device, 502)
    for offset in network.generate_event_times(network.sample_log_uniform(1, 4)):
        session.offset_seconds = max(session.offset_seconds, offset)
        session.exchange_messages(12, response_bytes, 0.004)
    return device


def simulate_air_handler(network: SimulatedNetwork) -> Host:
    """An HVAC unit that is polled over BACnet, and monitored with SNMP and ICMP echo."""
    device = network.create_device(MICROCONTROLLER_STACK, OLD_LINUX_STACK)
    for offset in network.generate_event_times(network.sample_log_uniform(20, 60)):
        session = network.open_datagram_session(
            offset, network.servers[1], device, network.rng.choice((47808, 47808, 161))
        )
        for _ in range(network.sample_log_uniform_int(1, 5)):
            session.exchange_messages(network.sample_log_uniform_int(17, 90), network.sample_log_uniform_int(23, 400))
            session.advance_time(network.sample_log_uniform(0.005, 0.05))
    for sequence, offset in enumerate(network.generate_event_times(60)):
        network.open_datagram_session(offset, network.servers[2], device, 0).exchange_icmp_echo(sequence)
    return device


def simulate_barcode_scanner(network: SimulatedNetwork) -> Host:
    """A scanner that posts each bag tag or boarding pass over HTTP."""
    device = network.create_device(OLD_LINUX_STACK, WINDOWS_STACK)
    for offset in network.generate_event_times(network.sample_log_uniform(6, 25), jitter=0.8):
        session = network.open_tcp_connection(offset, device, network.servers[3], 8080)
        session.exchange_messages(
            network.sample_log_uniform_int(240, 700), network.sample_log_uniform_int(130, 900), 0.02
        )
        session.close()
    return device


def simulate_display(network: SimulatedNetwork) -> Host:
    """A display that fetches flight information over HTTPS."""
    device = network.create_device(LINUX_STACK, WINDOWS_STACK)
    for offset in network.generate_event_times(network.sample_log_uniform(15, 45)):
        session = network.open_tcp_connection(offset, device, network.servers[3], 443)
        session.perform_tls_handshake()
        session.exchange_messages(
            network.sample_log_uniform_int(200, 500), network.sample_log_uniform_int(1500, 30_000), 0.03
        )
        session.close()
    return device


def simulate_kiosk(network: SimulatedNetwork) -> Host:
    """A check-in kiosk that connects to airlines' servers on the internet."""
    device = network.create_device(WINDOWS_STACK, LINUX_STACK)
    for offset in network.generate_event_times(network.sample_log_uniform(20, 60), jitter=0.7):
        network.open_datagram_session(offset, device, network.servers[2], 53).exchange_messages(
            network.sample_log_uniform_int(28, 60), network.sample_log_uniform_int(60, 240)
        )
        session = network.open_tcp_connection(offset + 0.02, device, network.rng.choice(network.cloud_hosts), 443)
        session.perform_tls_handshake()
        for _ in range(network.sample_log_uniform_int(1, 6)):
            session.exchange_messages(
                network.sample_log_uniform_int(300, 2500), network.sample_log_uniform_int(400, 40_000), 0.08
            )
            session.advance_time(network.sample_log_uniform(0.02, 5))
        session.close(reset=network.rng.random() < 0.2)
    return device


def simulate_camera(network: SimulatedNetwork) -> Host:
    """A camera that uploads still images. This is a hard negative: like exfiltration, it is mostly outbound."""
    device = network.create_device(OLD_LINUX_STACK, LINUX_STACK)
    for offset in network.generate_event_times(network.sample_log_uniform(20, 60), jitter=0.4):
        session = network.open_tcp_connection(offset, device, network.servers[4], 443)
        session.perform_tls_handshake()
        session.exchange_messages(
            network.sample_log_uniform_int(8000, 50_000), network.sample_log_uniform_int(120, 300), 0.01
        )
        session.close()
    return device


def simulate_ntp_and_syslog(network: SimulatedNetwork, device: Host) -> None:
    for offset in network.generate_event_times(network.sample_log_uniform(250, 1000)):
        network.open_datagram_session(offset, device, network.servers[2], 123).exchange_messages(48, 48)
    for offset in network.generate_event_times(400, jitter=1):
        network.open_datagram_session(offset, device, network.servers[5], 514).exchange_messages(
            network.sample_log_uniform_int(70, 300)
        )


class NetworkProfile(NamedTuple):
    subnet_octet: int
    device_counts: dict[Callable[[SimulatedNetwork], Host], int]  # by device model


NETWORK_PROFILES = {
    "baggage": NetworkProfile(
        10,
        {
            simulate_conveyor: 5,
            simulate_barcode_scanner: 12,
            simulate_camera: 6,
            simulate_sensor: 15,
            simulate_display: 3,
            simulate_kiosk: 3,
        },
    ),
    "terminal": NetworkProfile(
        20,
        {
            simulate_kiosk: 12,
            simulate_display: 14,
            simulate_barcode_scanner: 6,
            simulate_camera: 8,
            simulate_sensor: 10,
        },
    ),
    "building": NetworkProfile(
        30,
        {simulate_air_handler: 14, simulate_sensor: 40, simulate_conveyor: 2, simulate_camera: 4, simulate_kiosk: 1},
    ),
}


def simulate_exfiltration(network: SimulatedNetwork) -> Host:
    """A compromised device that sends files in small chunks, each to one of many external hosts.

    Every connection completes, at about two per second, so the traffic resembles no scan, flood or brute force.
    """
    device = network.create_device(OLD_LINUX_STACK, LINUX_STACK)
    destinations = [network.create_external_host() for _ in range(network.sample_log_uniform_int(8, 16))]
    for offset in network.generate_event_times(network.sample_log_uniform(0.4, 0.7), jitter=0.5):
        session = network.open_tcp_connection(offset, device, network.rng.choice(destinations), 443)
        session.exchange_messages(network.sample_log_uniform_int(60, 120), 16)
        for _ in range(network.sample_log_uniform_int(2, 4)):
            session.exchange_messages(network.sample_log_uniform_int(900, 4000))
        session.exchange_messages(32, 8)
        session.close()
    return device


@dataclass(frozen=True)
class GeneratedTraffic:
    pcap_generator: PcapGenerator
    device_addresses: list[str]
    compromised_addresses: list[str]


def generate_traffic(
    system: str, seed: int, start_seconds: float, duration_seconds: float, compromised_host_count: int = 0
) -> GeneratedTraffic:
    """Generate the traffic of the network `system`, which is a key of NETWORK_PROFILES."""
    subnet_octet, device_counts = NETWORK_PROFILES[system]
    network = SimulatedNetwork(subnet_octet, PcapGenerator(start_seconds, duration_seconds, random.Random(seed)))
    devices = [simulate_device(network) for simulate_device, count in device_counts.items() for _ in range(count)]
    for device in devices:
        simulate_ntp_and_syslog(network, device)
    compromised_addresses = [simulate_exfiltration(network).address for _ in range(compromised_host_count)]
    return GeneratedTraffic(network.pcap_generator, [device.address for device in devices], compromised_addresses)
