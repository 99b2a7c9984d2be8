"""Scans of one host's ports, and sweeps over many hosts."""

import asyncio

from lab import clients, emulators, services
from lab.network import SERVERS
from lab.scenario import CaptureSpec, family
from lab.testbed import Testbed

COMMON_PORTS = (21, 22, 23, 25, 53, 80, 110, 111, 135, 139, 143, 443, 445, 502, 1883, 3306, 3389, 5900, 8080)
SWEPT_PORTS = (22, 23, 80, 102, 443, 445, 502, 1433, 1883, 3389, 5555, 8080)


async def _expose_ports(testbed: Testbed) -> str:
    """Open random ports, set the others to reject or drop, and return a description."""
    ports = testbed.rng.sample_up_to(COMMON_PORTS, 8)
    for port in ports:
        await emulators.start_discard_server(testbed, port, testbed.rng.choose(b"", b"220 ready\r\n"))
    accept_rule = f"tcp dport {{ {', '.join(map(str, ports))} }} accept"
    other_ports_state, rules = testbed.rng.choose(
        ("closed", []),
        ("closed", []),
        ("filtered", [accept_rule, "meta l4proto { tcp, udp } drop"]),
        ("filtered below 1024", [accept_rule, "th dport < 1024 drop"]),
        ("prohibited", [accept_rule, "meta l4proto { tcp, udp } reject with icmpx admin-prohibited"]),
    )
    testbed.server_side.add_filter_rules(*rules)
    return f"{len(ports)} ports open, the others {other_ports_state}"


async def _run_nmap(testbed: Testbed, options: str, targets: list[str]) -> None:
    target_file = services.write_file("targets", *targets)
    # Without --send-ip, nmap treats the gateway as a neighbor, and aborts if the ARP reply is slow.
    await testbed.capture_traffic(
        testbed.run("nmap", "-n", "--send-ip", f"-{testbed.ip_version}", *options.split(), "-iL", target_file)
    )


async def _scan_ports(testbed: Testbed, mode: str, ports: int, timing_options: str = "", hosts: int = 1) -> CaptureSpec:
    rng = testbed.rng
    testbed.build_network(servers=hosts)
    exposure = await _expose_ports(testbed)
    port_options = rng.choose(f"--top-ports {min(ports, 4000)}", f"--top-ports {min(ports, 4000)}", f"-p 1-{ports}")
    timing_options = timing_options or rng.choose(
        "-T3", "-T4", "-T5", f"--max-rate {rng.log_uniform_int(5, 500)}", "--min-rate 2000"
    )
    options = f"{mode} {port_options} {timing_options} {rng.choose('', '', '-r')} {rng.choose('', '-Pn')}"
    await _run_nmap(testbed, options, testbed.servers)
    return testbed.build_spec(f"nmap {' '.join(options.split())}; {exposure}", ports=min(ports, 15), targets=hosts)


@family("portscan", 4)
async def nmap_slow(testbed: Testbed) -> CaptureSpec:
    timing_options, testbed.duration_seconds = testbed.rng.round_robin(
        ("-T1", 330), ("--scan-delay 4s", 200), ("-T2", 90), ("--scan-delay 1s", 120)
    )
    return await _scan_ports(
        testbed, testbed.rng.round_robin("-sS", "-sS", "-sT") + " --max-retries 0", 200, timing_options
    )


@family("portscan", 7)
async def nmap_syn(testbed: Testbed) -> CaptureSpec:
    return await _scan_ports(testbed, "-sS", testbed.rng.round_robin(1000, 20, 100, 10000, 1000, 40, 300))


@family("portscan", 4)
async def nmap_connect(testbed: Testbed) -> CaptureSpec:
    return await _scan_ports(testbed, "-sT", testbed.rng.round_robin(1000, 25, 100, 4000))


@family("portscan", 6)
async def nmap_flags(testbed: Testbed) -> CaptureSpec:
    """FIN, NULL, Xmas, ACK, window and Maimon scans."""
    return await _scan_ports(
        testbed,
        testbed.rng.round_robin("-sF", "-sN", "-sX", "-sA", "-sW", "-sM"),
        testbed.rng.log_uniform_int(40, 2000),
    )


@family("portscan", 4)
async def nmap_udp(testbed: Testbed) -> CaptureSpec:
    testbed.duration_seconds += 30  # hosts limit their ICMP errors, and nmap slows down to match
    return await _scan_ports(testbed, "-sU", testbed.rng.round_robin(1000, 30, 100, 300))


@family("portscan", 6)
async def nmap_fingerprint(testbed: Testbed) -> CaptureSpec:
    """Version and operating system detection."""
    return await _scan_ports(
        testbed, testbed.rng.round_robin("-sV", "-O", "-sV -O"), testbed.rng.choose(100, 1000), "-T4"
    )


@family("portscan", 4)
async def nmap_subnet(testbed: Testbed) -> CaptureSpec:
    """A few ports on each of several live hosts."""
    return await _scan_ports(
        testbed,
        testbed.rng.round_robin("-sS", "-sT"),
        testbed.rng.log_uniform_int(10, 200),
        "-T4",
        testbed.rng.log_uniform_int(4, 30),
    )


@family("portscan", 12)
async def nmap_sweep(testbed: Testbed) -> CaptureSpec:
    rng = testbed.rng
    span, port = rng.choose(30, 62, 126, 254, 254, 510, 1000), rng.choose(*SWEPT_PORTS)
    udp_port = rng.choose(53, 123, 161, 1900, 47808)
    probe = rng.round_robin(
        *("-sn -PE", f"-sn -PS{port}", f"-sn -PU{udp_port}", f"-sn -PA{port}", "-sn", "-sn -PE"),
        *(f"-Pn -sS -p {port}", f"-Pn -sT -p {port}", f"-Pn -sU -p {udp_port}", "-Pn -sS -p 22,80,443"),
    )
    testbed.build_network(servers=max(2, round(span * rng.log_uniform(0.02, 0.5))), span=span)
    if rng.bernoulli(0.5):
        await emulators.start_discard_server(testbed, port)
    if rng.bernoulli(0.3):
        testbed.server_side.set_sysctls({"ipv4/ip_forward": 1})
        testbed.server_side.run_ip_commands(f"route replace unreachable {SERVERS[testbed.ip_version]}")
    timing_options = rng.choose("-T3", "-T4", "--min-rate 500", f"--max-rate {rng.log_uniform_int(3, 100)}")
    options = f"{probe} {timing_options} {rng.choose('', '--randomize-hosts')}".strip()
    await _run_nmap(testbed, options, testbed.address_block)
    return testbed.build_spec(f"nmap {options}; {len(testbed.servers)} of {span} addresses live", targets=25)


@family("portscan", 2)
async def fping_sweep(testbed: Testbed) -> CaptureSpec:
    span, interval_ms = testbed.rng.round_robin(254, 1000), testbed.rng.log_uniform_int(2, 60)
    testbed.build_network(servers=testbed.rng.log_uniform_int(5, 60), span=span)
    await testbed.capture_traffic(
        testbed.run(
            "fping", "-q", "-i", interval_ms, "-r", testbed.rng.choose(0, 1, 3), *testbed.address_block, may_fail=True
        )
    )
    return testbed.build_spec(f"fping over {span} addresses, one every {interval_ms} ms", targets=200)


@family("portscan", 4)
async def telnet_sweep(testbed: Testbed) -> CaptureSpec:
    """Scattered addresses probed for Telnet, as by Mirai: with bare SYNs, or with the system's own connections."""
    rng = testbed.rng
    testbed.build_network(servers=rng.log_uniform_int(3, 40), span=20000, ipv6=0)
    await emulators.start_telnet_server(testbed, 23)
    targets, rate = (
        [*rng.sample(testbed.address_block, rng.log_uniform_int(200, 1000)), *testbed.servers],
        rng.log_uniform_int(5, 150),
    )
    rng.shuffle(targets)
    if rng.round_robin(True, False):
        timing_options = f"--max-retries 0 --min-rate {rate} --max-rate {rate} --min-hostgroup 1024"
        await _run_nmap(
            testbed, f"-Pn -sS -p {rng.choose('23', '23,2323')} -g {rng.randint(1024, 65535)} {timing_options}", targets
        )
    else:
        timeout_seconds = rng.choose(0.9, 2, 5)

        async def probe(index: int, target: str) -> None:
            await asyncio.sleep(index / rate)
            await clients.run_connection(
                target, 23, lambda connection: connection.request(b"", b"login: "), timeout_seconds=timeout_seconds
            )

        await testbed.capture_traffic(*(probe(index, target) for index, target in enumerate(targets)))
    return testbed.build_spec(f"Telnet sweep of scattered addresses, {rate} a second", targets=40)


@family("portscan", 4)
async def nmap_all_ports(testbed: Testbed) -> CaptureSpec:
    """Every port, as fast as a LAN allows."""
    testbed.build_network(round_trip=0)
    exposure = await _expose_ports(testbed)
    options = f"{testbed.rng.round_robin('-sS', '-sT')} -p- {testbed.rng.choose('-T4', '-T5', '--min-rate 10000')}"
    await _run_nmap(testbed, options, testbed.servers)
    return testbed.build_spec(f"nmap {options}; {exposure}", ports=500)
