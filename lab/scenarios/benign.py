"""Benign traffic that resembles attacks: many connections, ports, peers or packets, or no responses."""

import asyncio
import itertools
import socket
from collections.abc import Callable
from functools import partial

from lab import clients, emulators, services
from lab.clients import Connection, generate_ticks, run_connection
from lab.network import SERVERS, TO_CLIENTS, TO_SERVERS
from lab.scenario import CaptureSpec, family
from lab.services import PAGE_SIZES, PASSWORD, USER
from lab.testbed import Actor, Testbed

Job = Callable[[], Actor]


async def _run_periodically(
    testbed: Testbed, period: float, job: Job, *, stagger: bool = True, jitter: float = 0
) -> None:
    async for _ in generate_ticks(testbed, period, stagger=stagger, jitter=jitter):
        await job()


async def _run_poisson_arrivals(testbed: Testbed, rate: float, job: Job) -> None:
    """Start `job` as a Poisson process of `rate` per second, without waiting for earlier jobs."""
    clock = asyncio.get_running_loop().time
    deadline = clock()
    async with asyncio.TaskGroup() as group:
        for _ in range(int(2 * rate * testbed.duration_seconds)):
            group.create_task(job())
            deadline += testbed.rng.expovariate(rate)
            if deadline > clock():
                await asyncio.sleep(deadline - clock())


async def _poll(
    testbed: Testbed,
    port: int,
    send_request: clients.ConnectionHandler,
    period: float,
    keep_alive: bool,
    tls: bool = False,
) -> None:
    """Poll every server each `period` seconds, simultaneously or staggered. `keep_alive` reuses connections."""
    stagger = testbed.rng.bernoulli(0.5)

    async def poll_repeatedly(connection: Connection) -> None:
        await _run_periodically(testbed, period, partial(send_request, connection), stagger=stagger)

    visits = [
        partial(run_connection, server, port, poll_repeatedly if keep_alive else send_request, tls=tls)
        for server in testbed.servers
    ]
    pollers = (_run_periodically(testbed, period, item, stagger=stagger and not keep_alive) for item in visits)
    await testbed.capture_traffic(*pollers, warmup_seconds=testbed.rng.choose(0, 3))


@family("benign", 10)
async def modbus_poller(testbed: Testbed) -> CaptureSpec:
    rng = testbed.rng
    count, period = rng.round_robin((1, 0.1), (6, 1), (1, 0.02), (30, 2), (1, 1), (12, 0.25), (3, 0.5))
    keep_alive, reset = rng.round_robin(False, False, True), rng.bernoulli(0.25)
    testbed.build_network(servers=count, round_trip=rng.choose(0, 0, 0.01), ipv6=0.05)
    await emulators.start_modbus_server(testbed, port := rng.choose_port(502))
    blocks = [rng.log_uniform_int(1, 120) for _ in range(rng.choose(1, 1, 3))]

    async def send_request(connection: Connection) -> None:
        if reset:
            connection.reset_on_close()
        for registers in blocks:
            await connection.read_modbus_registers(registers)

    await _poll(testbed, port, send_request, period, keep_alive)
    description = (
        f"Modbus polls of {count} controllers every {period} s over {'kept' if keep_alive else 'new'} connections"
    )
    return testbed.build_spec(description, targets=count, replies=15)


@family("benign", 8)
async def http_poller(testbed: Testbed) -> CaptureSpec:
    """Health checks, dashboards and camera snapshots, some of which log in each time."""
    rng = testbed.rng
    count, period = rng.round_robin((1, 1), (20, 5), (1, 0.2), (4, 1), (1, 2))
    keep_alive, tls = rng.round_robin(False, False, False, True), rng.round_robin(False, False, True)
    testbed.build_network(servers=count)
    testbed.duration_seconds += 30
    await services.start_web_server(testbed, port := rng.choose_port(443 if tls else 80), tls=tls)
    path, headers = f"/{rng.choose(*PAGE_SIZES[:7])}", clients.build_browser_headers(testbed)
    await _poll(
        testbed,
        port,
        lambda connection: connection.request_http(path, headers=headers, keep_alive=keep_alive),
        period,
        keep_alive,
        tls,
    )
    description = (
        f"HTTP{'S' * tls} polls of {count} servers every {period} s over {'kept' if keep_alive else 'new'} connections"
    )
    return testbed.build_spec(description, targets=count, replies=15)


@family("benign", 3)
async def port_monitor(testbed: Testbed) -> CaptureSpec:
    """A monitor or load balancer that checks known services by connecting and disconnecting."""
    rng = testbed.rng
    count, period, ports = rng.round_robin((3, 2, [80]), (25, 20, [22, 80, 443]), (10, 10, [22, 25, 443, 3306, 8080]))
    testbed.build_network(servers=count)
    testbed.duration_seconds += 50
    for port in ports:
        await emulators.start_discard_server(testbed, port, b"220 ready\r\n" if port < 80 else b"")
    testbed.server_side.add_filter_rules(_build_drop_rule(testbed, testbed.servers[-1:]))
    reset = rng.bernoulli(0.5)

    async def disconnect(connection: Connection) -> None:
        if reset:
            connection.reset_on_close()

    checks = itertools.product(testbed.servers, ports)
    await testbed.capture_traffic(
        *(
            _run_periodically(testbed, period, partial(run_connection, *check, disconnect, timeout_seconds=2))
            for check in checks
        )
    )
    return testbed.build_spec(
        f"checks of {len(ports)} ports on {count} hosts every {period} s, one host down", connections=20
    )


def _build_drop_rule(testbed: Testbed, addresses: list[str]) -> str:
    return f"{'ip6' if testbed.ip_version == 6 else 'ip'} daddr {{ {', '.join(addresses)} }} drop"


@family("benign", 4)
async def ping_monitor(testbed: Testbed) -> CaptureSpec:
    count, period = testbed.rng.round_robin((24, 1), (60, 30), (40, 10), (2, 0.2))
    testbed.build_network(servers=count)
    testbed.duration_seconds += 40
    testbed.server_side.add_filter_rules(
        _build_drop_rule(testbed, testbed.rng.sample_up_to(testbed.servers, 1 + count // 8))
    )
    options = (
        f"-q -c {int(testbed.duration_seconds / period) + 1} -p {period * 1000:.0f} -b {testbed.rng.choose(32, 56, 56)}"
    )
    await testbed.capture_traffic(testbed.run("fping", *options.split(), *testbed.servers, may_fail=True))
    return testbed.build_spec(
        f"fping of {count} known hosts every {period} s, a few down", targets=count, replies=count
    )


@family("benign", 4)
async def snmp_monitor(testbed: Testbed) -> CaptureSpec:
    rng = testbed.rng
    count, period, value_count = rng.round_robin((40, 30, 20), (25, 5, 1), (5, 20, 200), (60, 15, 3))
    testbed.build_network(servers=count)
    testbed.duration_seconds += 30
    port, max_size, stagger = rng.choose(161, 161, 47808), rng.choose(80, 1200), rng.bernoulli(0.5)
    for server in testbed.servers[rng.randint(0, count // 8) :]:
        emulators.start_udp_responder(testbed, server, port, lambda: [rng.randint(50, max_size)])

    async def read(server: str) -> None:
        with clients.create_udp_socket(testbed, testbed.clients[0]) as udp_socket:
            for _ in range(value_count):
                await clients.query_udp(udp_socket, bytes(rng.randint(40, 48)), server, port)

    await testbed.capture_traffic(
        *(_run_periodically(testbed, period, partial(read, server), stagger=stagger) for server in testbed.servers)
    )
    return testbed.build_spec(
        f"SNMP-like polls of {count} devices, {value_count} values every {period} s", targets=count, replies=count
    )


@family("benign", 6)
async def ssh_jobs(testbed: Testbed) -> CaptureSpec:
    rng = testbed.rng
    count, period = rng.round_robin((1, 15), (1, 10), (12, 60), (1, 20), (4, 30), (1, 5))
    testbed.build_network(servers=count)
    testbed.duration_seconds += 110
    await services.start_ssh_server(testbed, port := rng.choose_port(22))
    options, uses_scp, max_size = (
        clients.configure_ssh_client(testbed, PASSWORD),
        rng.round_robin(False, True, False),
        rng.log_uniform_int(200, 2e5),
    )

    async def job(server: str) -> None:
        size = rng.log_uniform_int(max_size / 10, max_size)
        if uses_scp:
            await testbed.run(
                "scp", *options, "-P", port, services.create_sparse_file("report", size), f"[{server}]:report"
            )
        else:
            await testbed.run("ssh", *options, "-p", port, server, f"head -c {size} /dev/zero | tr '\\0' ' '")

    await testbed.capture_traffic(
        *(_run_periodically(testbed, period, partial(job, server)) for server in testbed.servers)
    )
    testbed.require_logged("Accepted password", 5)
    return testbed.build_spec(f"{'scp' if uses_scp else 'ssh'} jobs on {count} hosts every {period} s", connections=5)


@family("benign", 6)
async def ftp_jobs(testbed: Testbed) -> CaptureSpec:
    """Uploads that log in each time. In passive mode, every file goes to another port."""
    rng = testbed.rng
    files, period = rng.round_robin((1, 10), (300, 60), (1, 15), (40, 20), (100, 30), (3, 5))
    testbed.build_network()
    testbed.duration_seconds += 90
    await services.start_ftp_server(testbed, port := rng.choose_port(21))
    uploads = [
        f"put {services.create_sparse_file(f'out/{n}', rng.log_uniform_int(200, 40000))} {n}" for n in range(files)
    ]
    mode = rng.round_robin("-p", "-p", "-A", "-p", "-p", "-p")
    script = "\n".join([f"user {USER} {PASSWORD}", "binary", *uploads, "quit", ""])
    await testbed.capture_traffic(
        _run_periodically(
            testbed,
            period,
            partial(testbed.run, "tnftp", "-n", mode, testbed.server, port, stdin=script),
            stagger=False,
        )
    )
    testbed.require_logged("OK UPLOAD", 6)
    return testbed.build_spec(f"ftp {mode} uploads of {files} files every {period} s", connections=6, ports=5)


@family("benign", 2)
async def telnet_jobs(testbed: Testbed) -> CaptureSpec:
    count, period = testbed.rng.round_robin((1, 10), (20, 60))
    testbed.build_network(servers=count)
    testbed.duration_seconds += 110
    await emulators.start_telnet_server(testbed, 23)

    async def read_status(connection: Connection) -> None:
        await connection.telnet_login(USER, PASSWORD, b"$ ")
        for _ in range(testbed.rng.randint(1, 5)):
            await connection.request(b"show status\r\n", b"$ ")

    await _poll(testbed, 23, read_status, period, keep_alive=False)
    testbed.require_logged("telnet: accepted", 10)
    return testbed.build_spec(f"a script reads {count} devices over Telnet every {period} s", connections=10)


@family("benign", 6)
async def bulk_transfer(testbed: Testbed) -> CaptureSpec:
    """Backups and downloads, in one stream or several."""
    rng = testbed.rng
    streams, rate = rng.round_robin(1, 1, 8, 4, 1, 16), rng.log_uniform_int(3e6, 300e6)
    testbed.build_network(round_trip=None if rate < 20e6 else 0)
    testbed.limit_bandwidth(rate)
    transfer_type = rng.round_robin("scp", "download", "upload")
    size = 50_000_000 // streams
    if transfer_type == "scp":
        await services.start_ssh_server(testbed, port := rng.choose_port(22))
        options = [
            *clients.configure_ssh_client(testbed, PASSWORD),
            "-P",
            port,
            services.create_sparse_file("backup", size),
        ]
        await testbed.capture_traffic(
            *(testbed.run("scp", *options, f"{testbed.host}:{stream}") for stream in range(streams))
        )
    else:
        await services.start_web_server(testbed, port := rng.choose_port(80, 873, 445))
        services.create_sparse_file("www/image", size)
        path, body = ("/image", 0) if transfer_type == "download" else ("/login", size)
        transfers = (
            run_connection(testbed.server, port, lambda connection: connection.request_http(path, body=body))
            for _ in range(streams)
        )
        await testbed.capture_traffic(*transfers, warmup_seconds=rng.choose(0, 0.5))
    return testbed.build_spec(f"{transfer_type} in {streams} streams at {rate / 1e6:.0f} Mbit/s", bytes=1e6)


@family("benign", 5)
async def video_stream(testbed: Testbed) -> CaptureSpec:
    """Cameras that send to a recorder: a burst of full datagrams for each frame, and little or nothing back."""
    rng = testbed.rng
    cameras, rate = rng.round_robin((1, 4e6), (6, 1e6), (1, 25e6), (20, 0.5e6), (1, 1e6))
    testbed.build_network(clients=cameras, round_trip=0)
    datagram_size, frames, base = rng.choose(1200, 1328), rng.choose(15, 25, 30), rng.choose_port(5004)
    reports = rng.choose(0, 0.002)

    async def stream_video(camera_index: int, camera: str) -> None:
        udp_socket, port = clients.create_udp_socket(testbed, camera), base + 2 * camera_index
        emulators.start_udp_responder(testbed, testbed.server, port, lambda: [60] * rng.bernoulli(reports))
        async for frame in generate_ticks(testbed, 1 / frames, stagger=True):
            size = rate / 8 / frames * (rng.uniform(0.5, 1.2) if frame % frames else 4)
            count, remainder = divmod(int(size), datagram_size)
            for length in [datagram_size] * count + [
                remainder if datagram_size == 1200 else datagram_size
            ]:  # MPEG-TS pads its last datagram
                clients.send_datagram(udp_socket, bytes(length), testbed.server, port)

    await testbed.capture_traffic(*itertools.starmap(stream_video, enumerate(testbed.clients)))
    return testbed.build_spec(f"{cameras} video streams of {rate / 1e6} Mbit/s over UDP", sources=cameras, bytes=1e6)


@family("benign", 4)
async def udp_download(testbed: Testbed) -> CaptureSpec:
    """QUIC, tunnels and file shares: small requests, and many large datagrams back, some in fragments."""
    rng = testbed.rng
    count, port, sizes, rate = rng.round_robin(
        (1, 443, [1250] * 10, 150), (12, 443, [1200] * 6, 100), (1, 4500, [1340, 1340], 500), (2, 2049, [8300], 100)
    )
    testbed.build_network(servers=count, span=20000, round_trip=0)
    udp_sockets = {server: clients.create_udp_socket(testbed, testbed.clients[0]) for server in testbed.servers}
    for server in testbed.servers:
        emulators.start_udp_responder(testbed, server, port, lambda: sizes)

    async def request_data() -> None:
        server = testbed.servers[rng.log_uniform_int(1, count) - 1]
        clients.send_datagram(udp_sockets[server], bytes(rng.randint(35, 130)), server, port)

    await testbed.capture_traffic(_run_poisson_arrivals(testbed, rate, request_data))
    return testbed.build_spec(f"downloads from {count} servers on UDP port {port}", bytes=1e6, replies=1000)


@family("benign", 3)
async def voice_calls(testbed: Testbed) -> CaptureSpec:
    rng = testbed.rng
    calls, size = rng.round_robin(1, 8, 30), rng.choose(32, 172)
    testbed.build_network(clients=rng.choose(1, calls), round_trip=None if calls == 1 else 0)

    async def run_call(port: int) -> None:
        udp_socket = clients.create_udp_socket(testbed, rng.choice(testbed.clients))
        emulators.start_udp_responder(testbed, testbed.server, port, lambda: [size])
        async for _ in generate_ticks(testbed, 0.02, stagger=True):
            clients.send_datagram(udp_socket, bytes(size), testbed.server, port)

    await testbed.capture_traffic(*map(run_call, rng.sample(range(10000, 20000, 2), calls)))
    return testbed.build_spec(f"{calls} voice calls through one gateway", ports=calls, replies=500)


@family("benign", 4)
async def log_collector(testbed: Testbed) -> CaptureSpec:
    """Syslog and flow export: datagrams from many hosts that are never answered."""
    rng = testbed.rng
    count, rate, port, sizes = rng.round_robin(
        (1, 300, 514, (90, 400)), (80, 100, 514, (60, 600)), (5, 200, 2055, (900, 1340)), (200, 30, 8125, (20, 90))
    )
    testbed.build_network(clients=count, round_trip=0)
    emulators.start_udp_responder(testbed, testbed.server, port)
    udp_sockets = [clients.create_udp_socket(testbed, source, rng.choose(0, port)) for source in testbed.clients]

    async def report() -> None:
        udp_socket = udp_sockets[rng.log_uniform_int(1, count) - 1]
        for _ in range(rng.choose(1, 1, 2, 8)):
            clients.send_datagram(udp_socket, bytes(rng.randint(*sizes)), testbed.server, port)

    await testbed.capture_traffic(_run_poisson_arrivals(testbed, rate / 3, report))
    return testbed.build_spec(f"{count} hosts send about {rate} messages a second to port {port}", packets=300)


async def _browse(testbed: Testbed, port: int, tls: bool, rate: float, parallel: int, *others: Actor) -> None:
    """Pages of several objects each, over a few connections that then idle for a while."""
    rng = testbed.rng
    await services.start_web_server(testbed, port, tls=tls)

    async def fetch(connection: Connection) -> None:
        headers = clients.build_browser_headers(testbed)
        for _ in range(rng.log_uniform_int(1, 6)):
            [size] = rng.choices(PAGE_SIZES, weights=[10, 10, 10, 10, 8, 6, 3, 1, 0.1])
            await connection.request_http(f"/{size}", headers=headers)
            await asyncio.sleep(rng.log_uniform(0.001, 0.3))
        await asyncio.sleep(rng.choose(0, rng.log_uniform(1, 60)))

    async def load_page() -> None:
        source = testbed.clients[rng.log_uniform_int(1, len(testbed.clients)) - 1]
        servers = rng.choices(testbed.servers, k=rng.log_uniform_int(1, parallel))
        await asyncio.gather(*(run_connection(server, port, fetch, source=source, tls=tls) for server in servers))

    await testbed.capture_traffic(
        _run_poisson_arrivals(testbed, rate, load_page), *others, warmup_seconds=rng.choose(0, 5)
    )


@family("benign", 6)
async def web_server(testbed: Testbed) -> CaptureSpec:
    """Many visitors, or an office of them behind one address."""
    count, rate = testbed.rng.round_robin((200, 15), (30, 3), (400, 40), (1, 2), (100, 8), (2, 5))
    tls = testbed.rng.round_robin(False, True)
    testbed.build_network(clients=count)
    await _browse(testbed, testbed.rng.choose_port(443 if tls else 80), tls, rate, parallel=6)
    return testbed.build_spec(
        f"{count} addresses load {rate} pages a second{' over TLS' * tls}", connections=30, replies=100
    )


@family("benign", 4)
async def browser(testbed: Testbed) -> CaptureSpec:
    count, tls = testbed.rng.log_uniform_int(40, 400), testbed.rng.round_robin(True, True, False)
    testbed.build_network(servers=count, span=20000, round_trip=testbed.rng.log_uniform(0.008, 0.15), ipv6=0.3)
    testbed.server_side.add_filter_rules(
        _build_drop_rule(testbed, testbed.rng.sample_up_to(testbed.servers, count // 10))
    )
    await _browse(testbed, 443 if tls else 80, tls, testbed.rng.log_uniform(0.3, 1), parallel=60)
    return testbed.build_spec(f"a browser among {count} servers, a few blocked", targets=12, connections=15)


async def _resolve(testbed: Testbed, rate: float) -> None:
    rng = testbed.rng
    await services.start_dns_server(testbed)

    async def look_up() -> None:
        with clients.create_udp_socket(
            testbed, testbed.clients[rng.log_uniform_int(1, len(testbed.clients)) - 1]
        ) as udp_socket:
            await clients.query_udp(udp_socket, clients.build_dns_query(testbed), rng.choice(testbed.servers), 53)

    testbed.duration_seconds = min(testbed.duration_seconds, int(6000 / rate))
    await testbed.capture_traffic(_run_poisson_arrivals(testbed, rate, look_up))


@family("benign", 4)
async def dns_server(testbed: Testbed) -> CaptureSpec:
    count, rate = testbed.rng.round_robin((300, 300), (1, 40), (40, 30), (3, 150))
    testbed.build_network(clients=count)
    await _resolve(testbed, rate)
    return testbed.build_spec(f"{count} clients make {rate} DNS queries a second", replies=300)


@family("benign", 3)
async def dns_resolver(testbed: Testbed) -> CaptureSpec:
    count, rate = testbed.rng.round_robin((400, 150), (60, 10), (200, 40))
    testbed.build_network(servers=count, span=20000, round_trip=testbed.rng.log_uniform(0.01, 0.15), ipv6=0.3)
    testbed.server_side.add_filter_rules(
        _build_drop_rule(testbed, testbed.rng.sample_up_to(testbed.servers, count // 10))
    )
    await _resolve(testbed, rate)
    return testbed.build_spec(f"a resolver asks {count} name servers {rate} times a second", targets=40, replies=100)


@family("benign", 2)
async def time_server(testbed: Testbed) -> CaptureSpec:
    count = testbed.rng.round_robin(400, 80)
    testbed.build_network(clients=count)
    emulators.start_udp_responder(testbed, testbed.server, 123, lambda: [48])
    udp_sockets = [clients.create_udp_socket(testbed, source, testbed.rng.choose(0, 123)) for source in testbed.clients]
    await testbed.capture_traffic(
        *(
            _run_periodically(testbed, 16, partial(clients.query_udp, item, bytes(48), testbed.server, 123))
            for item in udp_sockets
        )
    )
    return testbed.build_spec(f"{count} clients ask for the time", sources=count * 0.9, replies=count * 0.9)


@family("benign", 7)
async def mqtt_fleet(testbed: Testbed) -> CaptureSpec:
    """Sensors that stay connected, or that connect, publish and disconnect each period."""
    rng = testbed.rng
    count, addresses, period, persistent = rng.round_robin(
        *((300, 300, 30, True), (40, 40, 1, True), (80, 1, 15, True), (1, 1, 0.01, True)),
        *((100, 100, 20, False), (1, 1, 2, False), (20, 1, 10, False)),
    )
    testbed.build_network(clients=addresses)
    testbed.duration_seconds += 30
    await services.start_mqtt_broker(testbed, port := rng.choose_port(1883))
    acknowledged, size, reconnection = rng.bernoulli(0.5), rng.log_uniform_int(10, 400), rng.choose(2, period)

    async def report(connection: Connection) -> None:
        if persistent and period >= 15 and rng.bernoulli(0.7):
            await connection.mqtt_ping()
        else:
            await connection.mqtt_publish(size + rng.randint(0, 8), acknowledged=acknowledged)

    async def session(connection: Connection) -> None:
        await connection.mqtt_connect(USER, PASSWORD)
        await (_run_periodically(testbed, period, partial(report, connection)) if persistent else report(connection))
        connection.mqtt_disconnect()

    sensors = (
        partial(run_connection, testbed.server, port, session, source=testbed.clients[n % addresses])
        for n in range(count)
    )
    await testbed.capture_traffic(
        *(_run_periodically(testbed, reconnection if persistent else period, sensor) for sensor in sensors)
    )
    testbed.require_logged("New client connected", count * 0.9)
    description = f"{count} MQTT sensors at {addresses} addresses report every {period} s"
    return testbed.build_spec(
        f"{description} over {'kept' if persistent else 'new'} connections", connections=count * 0.9, requests=40
    )


@family("benign", 4)
async def idle_connections(testbed: Testbed) -> CaptureSpec:
    """Connection pools and push channels: each does some work, then waits."""
    rng = testbed.rng
    count, addresses = rng.round_robin((60, 1), (500, 250), (150, 3), (100, 100))
    testbed.build_network(clients=addresses)
    testbed.duration_seconds += 50
    await services.start_web_server(testbed, port := rng.choose_port(80, 5432, 8080))
    interval, ramp_up_seconds, headers = (
        rng.choose(8, 12, 45),
        rng.choose(1, 30),
        clients.build_browser_headers(testbed),
    )

    async def wait_for_work(connection: Connection) -> None:
        async for _ in generate_ticks(testbed, interval, jitter=0.9):
            await connection.request_http(f"/{rng.choose(*PAGE_SIZES[:5])}", headers=headers)

    pool_connections = (
        partial(run_connection, testbed.server, port, wait_for_work, source=testbed.clients[n % addresses])
        for n in range(count)
    )
    await testbed.capture_traffic(
        *(_run_periodically(testbed, ramp_up_seconds, member) for member in pool_connections),
        warmup_seconds=rng.choose(0, 0, 10),
    )
    return testbed.build_spec(
        f"{count} mostly idle connections from {addresses} addresses", long_lived=count / 2, replies=count / 2
    )


@family("benign", 10)
async def retry_storm(testbed: Testbed) -> CaptureSpec:
    """Clients retry servers that are down. In some scenarios the servers recover halfway through."""
    rng = testbed.rng
    count, servers, period = rng.round_robin((1, 1, 1), (60, 1, 3), (1, 4, 2), (1, 1, 0.1), (200, 1, 10))
    drops_packets, recovers = rng.round_robin(False, True), rng.round_robin(False, False, True)
    testbed.build_network(clients=count, servers=servers)
    testbed.duration_seconds += 30
    port, timeout_seconds = rng.choose_port(443, 8883, 502, 80, 22, 5432), rng.choose(1.5, 5, 20)
    if drops_packets:
        testbed.server_side.add_filter_rules("drop")

    async def retry_connection(source: str, server: str) -> None:
        async with asyncio.TaskGroup() as group:
            async for _ in generate_ticks(testbed, period, jitter=rng.choose(0, 0.3), stagger=True):
                handler = partial(Connection.read_modbus_registers, register_count=10)
                attempt = group.create_task(
                    run_connection(server, port, handler, source=source, timeout_seconds=timeout_seconds)
                )
                if count > 1:  # a single client models a program whose threads connect concurrently
                    await attempt

    async def recover() -> None:
        if recovers:
            await asyncio.sleep(testbed.duration_seconds / 2)
            await emulators.start_modbus_server(testbed, port)
            testbed.server_side.run_command("nft", "flush", "ruleset")

    await testbed.capture_traffic(
        recover(), *itertools.starmap(retry_connection, itertools.product(testbed.clients, testbed.servers))
    )
    description = (
        f"{count} clients retry {servers} {'silent' if drops_packets else 'refusing'} servers every {period} s"
    )
    return testbed.build_spec(description + ", which come back" * recovers, attempts=20, connections=recovers)


@family("benign", 4)
async def peer_to_peer(testbed: Testbed) -> CaptureSpec:
    """One peer contacts many others, each on its own port. Some are offline."""
    rng = testbed.rng
    count, rate, offline_fraction = rng.log_uniform_int(50, 300), rng.log_uniform_int(3, 25), rng.uniform(0.15, 0.5)
    testbed.build_network(servers=count, span=20000, round_trip=rng.log_uniform(0.02, 0.2))
    peers = list(zip(testbed.servers, rng.sample(range(1025, 32768), count), strict=True))
    testbed.server_side.add_filter_rules(
        _build_drop_rule(testbed, testbed.servers[: int(count * offline_fraction * 0.8)])
    )
    for peer in peers[int(count * offline_fraction) :]:
        emulators.start_udp_responder(testbed, *peer, lambda: [rng.randint(60, 450)])
        await emulators.start_discard_server(testbed, peer[1], bytes(rng.log_uniform_int(68, 30000)))
    udp_socket, over_tcp = clients.create_udp_socket(testbed, testbed.clients[0]), rng.round_robin(0, 0.3)

    async def contact_peer() -> None:
        if rng.bernoulli(over_tcp):
            await run_connection(*rng.choice(peers), lambda connection: connection.request(bytes(68), 68))
        else:
            clients.send_datagram(udp_socket, bytes(rng.randint(60, 130)), *rng.choice(peers))

    await testbed.capture_traffic(_run_poisson_arrivals(testbed, rate, contact_peer))
    return testbed.build_spec(
        f"chatter with {count} peers, {offline_fraction:.0%} of them gone", targets=25, replies=20
    )


@family("benign", 3)
async def traceroute(testbed: Testbed) -> CaptureSpec:
    method, routers = testbed.rng.round_robin("", "-I", ""), testbed.rng.randint(4, 12)
    testbed.build_network(servers=testbed.rng.round_robin(1, 3, 4), routers=routers)
    if drops_packets := testbed.rng.round_robin(True, False, False):
        testbed.duration_seconds += 30
        testbed.server_side.add_filter_rules("drop")  # traceroute then tries all its 30 hops, on 90 ports
    traces = (partial(testbed.run, "traceroute", "-n", *method.split(), server) for server in testbed.servers)
    await testbed.capture_traffic(*(_run_periodically(testbed, 15, trace) for trace in traces))
    return testbed.build_spec(
        f"traceroute by {'ICMP' if method else 'UDP'} through {routers} routers{' to a silent host' * drops_packets}",
        packets=15,
    )


@family("benign", 5)
async def discovery(testbed: Testbed) -> CaptureSpec:
    """SSDP, mDNS, WS-Discovery and BACnet: multicast or broadcast queries, with a unicast response per device."""
    rng = testbed.rng
    broadcast = str(SERVERS[4].broadcast_address)
    group, port, answers = rng.round_robin(
        *(("239.255.255.250", 1900, 6), ("224.0.0.251", 5353, 1), ("239.255.255.250", 3702, 1)),
        *((broadcast, 47808, 1), (broadcast, 1900, 3)),
    )
    testbed.build_network(clients=rng.log_uniform_int(1, 12), servers=rng.log_uniform_int(8, 50), round_trip=0, ipv6=0)
    for node, link in (testbed.client_side, TO_SERVERS), (testbed.server_side, TO_CLIENTS):
        node.run_ip_commands(f"route add {'broadcast' if group == broadcast else ''} {group} dev {link}")
    for server in testbed.servers:
        size = 20 if port == 47808 else rng.randint(250, 400 if answers > 1 else 1300)
        emulators.start_discovery_responder(
            testbed, server, group, port, [size + rng.randint(0, 60) for _ in range(answers)]
        )

    async def search(udp_socket: socket.socket) -> None:
        udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        for _ in range(rng.randint(1, 3)):
            clients.send_datagram(udp_socket, bytes(rng.randint(90, 180)), group, port)
        await clients.query_udp(udp_socket, bytes(100), testbed.server, port)

    udp_sockets = [clients.create_udp_socket(testbed, source) for source in testbed.clients]
    await testbed.capture_traffic(
        *(_run_periodically(testbed, 15, partial(search, udp_socket)) for udp_socket in udp_sockets)
    )
    return testbed.build_spec(
        f"{len(udp_sockets)} hosts search for {len(testbed.servers)} devices on port {port}",
        replies=len(testbed.servers),
    )


@family("benign", 10)
async def calling_home(testbed: Testbed) -> CaptureSpec:
    """An IoT device periodically contacts scattered cloud, NTP or STUN servers."""
    rng = testbed.rng
    count, period, offline_fraction = rng.log_uniform_int(10, 60), rng.choose(10, 20, 30), rng.choose(0.1, 0.5, 1, 1)
    testbed.build_network(servers=count, span=60000, round_trip=rng.log_uniform(0.01, 0.2), ipv6=0.05)
    testbed.duration_seconds += 20
    testbed.server_side.add_filter_rules(_build_drop_rule(testbed, testbed.servers[: int(count * offline_fraction)]))
    protocol, port, size = rng.round_robin(
        ("ping", 0, 0), ("UDP", 123, 48), ("TCP", 443, 200), ("UDP", 3478, 20), ("UDP", 32100, 4)
    )
    shared_socket, stagger = clients.create_udp_socket(testbed, testbed.clients[0]), rng.bernoulli(0.4)
    one_socket = rng.bernoulli(0.5)

    async def contact_server(server: str) -> None:
        if protocol == "TCP":
            await run_connection(server, port, lambda connection: connection.exchange(size, 3000), timeout_seconds=5)
        elif one_socket:
            clients.send_datagram(shared_socket, bytes(size), server, port)
        else:
            with clients.create_udp_socket(testbed, testbed.clients[0]) as udp_socket:
                await clients.query_udp(udp_socket, bytes(size), server, port)

    if protocol == "ping":
        options = f"-q -c {testbed.duration_seconds // period + 1} -p {period * 1000} -i {rng.log_uniform_int(5, 200)}"
        await testbed.capture_traffic(testbed.run("fping", *options.split(), *testbed.servers, may_fail=True))
    else:
        await emulators.start_rpc_server(testbed, port)
        for server in testbed.servers:
            emulators.start_udp_responder(testbed, server, port, lambda: [48])
        await testbed.capture_traffic(
            *(
                _run_periodically(testbed, period, partial(contact_server, item), stagger=stagger)
                for item in testbed.servers
            )
        )
    description = f"a device tries {count} scattered hosts by {protocol} {port or ''} every {period} s"
    description += f", {offline_fraction:.0%} silent"
    return testbed.build_spec(description, targets=count * 0.8)


@family("benign", 4)
async def proxied_browser(testbed: Testbed) -> CaptureSpec:
    """All of a browser's connections go to one proxy, in a burst for each page."""
    testbed.build_network(round_trip=testbed.rng.choose(0.002, testbed.rng.log_uniform(0.01, 0.15)))
    testbed.duration_seconds += 20
    await _browse(
        testbed, testbed.rng.choose(443, 443, 3128, 8388), True, testbed.rng.log_uniform(0.2, 0.5), parallel=50
    )
    return testbed.build_spec("a browser behind a TLS proxy", connections=15, replies=50)


@family("benign", 8)
async def industrial_client(testbed: Testbed) -> CaptureSpec:
    """The same short binary exchange over a new connection, many times per second."""
    rng = testbed.rng
    testbed.build_network(servers=rng.choose(1, 1, 3), round_trip=rng.choose(0, 0, 0.002), ipv6=0.05)
    await emulators.start_rpc_server(
        testbed, port := rng.choose(102, 2404, 4840, 9600, 20000, 44818, rng.randint(1025, 30000))
    )
    message_sizes = [
        (rng.log_uniform_int(6, 120), rng.log_uniform_int(6, 400)) for _ in range(rng.round_robin(1, 3, 2, 6))
    ]
    rate, reset = rng.log_uniform_int(5, 30), rng.bernoulli(0.3)

    async def send_request(connection: Connection) -> None:
        if reset:
            connection.reset_on_close()
        for sizes in message_sizes:
            await connection.exchange(*sizes)

    await _poll(testbed, port, send_request, len(testbed.servers) / rate, keep_alive=False)
    return testbed.build_spec(
        f"{len(message_sizes)} exchanges on port {port}, reconnecting {rate} times a second", connections=50
    )


@family("benign", 6)
async def database_clients(testbed: Testbed) -> CaptureSpec:
    """File shares and databases: a login, then bursts of requests, over pooled or short connections."""
    rng = testbed.rng
    hosts, workers, requests, period = rng.round_robin(
        (1, 1, 3000, 10), (1, 8, 6, 0.6), (25, 25, 40, 15), (2, 30, 3000, 5)
    )
    testbed.build_network(clients=hosts, round_trip=0)
    await emulators.start_rpc_server(testbed, port := rng.round_robin(445, 3306, 445, 5432, 1433, 6379))
    max_size, pause_seconds = rng.choose(300, 4000, 30000), workers / rng.log_uniform_int(20, 200)

    async def run_session(connection: Connection) -> None:
        for sizes in (70, 250), (160, 300), (500, 90):
            await connection.exchange(*sizes)
        for _ in range(rng.log_uniform_int(requests / 3, requests)):
            await connection.exchange(rng.log_uniform_int(30, 400), rng.log_uniform_int(12, max_size))
            await asyncio.sleep(10 * pause_seconds if rng.bernoulli(0.1) else 0)

    sessions = (
        partial(run_connection, testbed.server, port, run_session, source=testbed.clients[n % hosts])
        for n in range(workers)
    )
    await testbed.capture_traffic(*(_run_periodically(testbed, period, session, jitter=0.5) for session in sessions))
    return testbed.build_spec(f"{workers} sessions from {hosts} hosts on port {port}", replies=100)


@family("benign", 5)
async def fast_stream(testbed: Testbed) -> CaptureSpec:
    """One steady UDP stream, as from a bandwidth test, an instrument or uncompressed media."""
    rng = testbed.rng
    testbed.build_network(round_trip=0)
    rate, size = rng.log_uniform_int(1000, 20000), rng.round_robin(1328, 1340, 1200, 300, 1024)
    port, udp_socket = (
        rng.choose(5001, 5201, 5004, rng.randint(1025, 30000)),
        clients.create_udp_socket(testbed, testbed.clients[0]),
    )
    emulators.start_udp_responder(testbed, testbed.server, port)

    async def stream() -> None:
        async for _ in generate_ticks(testbed, 10 / rate):
            for _ in range(10):
                clients.send_datagram(udp_socket, bytes(size), testbed.server, port)

    await testbed.capture_traffic(stream())
    return testbed.build_spec(f"a stream of {size}-byte datagrams, set to {rate} a second", packets=5000, rate=500)


@family("benign", 4)
async def broker_restart(testbed: Testbed) -> CaptureSpec:
    """Sensors, with their own addresses or behind NAT, all reconnect within seconds of a broker restart."""
    rng = testbed.rng
    count, addresses = rng.round_robin((300, 300), (60, 1), (80, 80), (200, 4))
    testbed.build_network(clients=addresses)
    testbed.duration_seconds += 20
    retry, heartbeat = rng.choose(2, 5, 10), rng.choose(10, 30)

    async def session(connection: Connection) -> None:
        await connection.mqtt_connect(USER, PASSWORD)
        await connection.mqtt_publish(rng.log_uniform_int(20, 300), acknowledged=True)
        await _run_periodically(testbed, heartbeat, connection.mqtt_ping)

    async def restart_broker() -> None:
        await asyncio.sleep(rng.uniform(1, 12))
        await services.start_mqtt_broker(testbed, 1883)

    sensors = (
        partial(run_connection, testbed.server, 1883, session, source=testbed.clients[n % addresses])
        for n in range(count)
    )
    await testbed.capture_traffic(restart_broker(), *(_run_periodically(testbed, retry, sensor) for sensor in sensors))
    return testbed.build_spec(
        f"{count} sensors at {addresses} addresses reconnect within {retry} s", connections=count * 0.8
    )


@family("benign", 3)
async def nat_gateway(testbed: Testbed) -> CaptureSpec:
    """An office behind one address: name look-ups, and pages from many servers."""
    rng = testbed.rng
    testbed.build_network(
        servers=rng.log_uniform_int(100, 400), span=60000, round_trip=rng.log_uniform(0.008, 0.08), ipv6=0
    )
    testbed.server_side.add_filter_rules(_build_drop_rule(testbed, testbed.servers[-5:]))
    await services.start_dns_server(testbed)
    rate = rng.log_uniform_int(1, 4)

    async def look_up() -> None:
        with clients.create_udp_socket(testbed, testbed.clients[0]) as udp_socket:
            await clients.query_udp(udp_socket, clients.build_dns_query(testbed), testbed.server, 53)

    await _browse(testbed, 443, False, rate, 20, _run_poisson_arrivals(testbed, 8 * rate, look_up))
    return testbed.build_spec(f"an office loads {rate} pages a second through NAT", targets=25, connections=40)
