"""Packet floods from addresses that are assigned to the sender."""

from lab import clients, emulators
from lab.scenario import CaptureSpec, family
from lab.testbed import Testbed


async def _run_hping(testbed: Testbed, options: str, port: int, increment_port: bool = False) -> CaptureSpec:
    rng = testbed.rng
    rate = rng.log_uniform_int(1000 if increment_port else 100, 20000)
    count = min(rate * testbed.duration_seconds, 20000)
    testbed.build_network(ipv6=0, round_trip=None if rate < 500 else 0)
    victim_state = rng.choose("listening", "listening", "closed", "silent")
    if victim_state == "listening":
        await emulators.start_discard_server(testbed, port)
        emulators.start_udp_responder(testbed, testbed.server, port)
    elif victim_state == "silent":
        testbed.server_side.add_filter_rules("drop")
    if "--icmp" not in options:
        options += f" -p {'++' * increment_port}{port} {rng.choose('', '', '--keep')}"
    await testbed.capture_traffic(
        testbed.run(
            "hping3", "-nq", *options.split(), "-c", count, "-i", f"u{10**6 // rate}", testbed.server, may_fail=True
        )
    )
    return testbed.build_spec(
        f"hping3 {options.strip()}, set to {rate} a second; victim {victim_state}", packets=1000, rate=80
    )


@family("ddos", 6)
async def syn_flood(testbed: Testbed) -> CaptureSpec:
    options = f"-S -w {testbed.rng.choose(512, 512, 8192, 64240)} -d {testbed.rng.choose(0, 0, 0, 120)}"
    return await _run_hping(testbed, options, testbed.rng.choose_port(80, 443, 22, 502, 1883))


@family("ddos", 5)
async def flag_flood(testbed: Testbed) -> CaptureSpec:
    flags = testbed.rng.round_robin("-A", "-R", "-A -P -d 512", "-R -F", "-F -P -U")
    return await _run_hping(testbed, flags, testbed.rng.choose_port(80, 443, 502))


@family("ddos", 3)
async def udp_flood(testbed: Testbed) -> CaptureSpec:
    return await _run_hping(
        testbed, f"--udp -d {testbed.rng.round_robin(0, 1200, 120)}", testbed.rng.choose_port(53, 80, 123, 5060)
    )


@family("ddos", 3)
async def icmp_flood(testbed: Testbed) -> CaptureSpec:
    return await _run_hping(testbed, f"--icmp -d {testbed.rng.round_robin(0, 56, 1200)}", 7)


@family("ddos", 3)
async def fragment_flood(testbed: Testbed) -> CaptureSpec:
    options = testbed.rng.round_robin("--udp -d 3000 --mtu 1200", "--icmp -d 2000 --mtu 1000", "-S -d 40 --frag")
    return await _run_hping(testbed, options, testbed.rng.choose_port(80))


@family("ddos", 4)
async def socket_flood(testbed: Testbed) -> CaptureSpec:
    """UDP from ordinary sockets on one or a few hosts, as flood scripts and bots send it."""
    rng = testbed.rng
    testbed.build_network(clients=rng.round_robin(1, 5, 1, 12), round_trip=0, ipv6=0.5)
    ports = rng.round_robin([rng.choose_port(80)], [rng.choose_port(53)], range(1, 65536), range(1, 65536))
    rate, payload = rng.log_uniform_int(800, 15000), bytes(rng.choose(16, 512, 1024, 1300))
    udp_sockets = [clients.create_udp_socket(testbed, source) for source in testbed.clients]

    async def flood() -> None:
        async for _ in clients.generate_ticks(testbed, 20 / rate):
            for udp_socket in rng.choices(udp_sockets, k=20):
                clients.send_datagram(udp_socket, payload, testbed.server, rng.choice(ports))

    await testbed.capture_traffic(flood())
    description = f"UDP flood of {len(ports)} ports from {len(udp_sockets)} hosts, set to {rate} a second"
    return testbed.build_spec(description, packets=5000, rate=300, sources=len(udp_sockets))


@family("ddos", 4)
async def rising_port_flood(testbed: Testbed) -> CaptureSpec:
    """Floods that increment the destination port, and so resemble a port scan."""
    options = testbed.rng.round_robin("-S -d 120", "--udp -d 1000", "-S", "--udp -d 64")
    return await _run_hping(testbed, options, testbed.rng.choose(1, 80, 1024), increment_port=True)
