"""Attacks that exhaust a service over completed connections, fast or slow."""

import asyncio

from lab import clients, emulators, services
from lab.clients import Connection, ConnectionHandler
from lab.scenario import CaptureSpec, family
from lab.testbed import Actor, Testbed


async def _run_connection_workers(
    testbed: Testbed, port: int, handler: ConnectionHandler, workers: int, period: float, tls: bool = False
) -> None:
    """Each worker opens a new connection every `period` seconds, or as soon as its last one has ended."""

    async def run_worker(source: str) -> None:
        await asyncio.sleep(testbed.rng.uniform(0, min(period, 2)))
        async for _ in clients.generate_ticks(testbed, period, jitter=0.5):
            await clients.run_connection(testbed.server, port, handler, source=source, tls=tls)

    await testbed.capture_traffic(
        *(run_worker(testbed.clients[worker % len(testbed.clients)]) for worker in range(workers))
    )


async def _hold_connections(
    testbed: Testbed, port: int, handler: ConnectionHandler, connections: int, rate: float, *others: Actor
) -> None:
    """Open connections at `rate` a second, and replace those that the server closes."""

    async def hold_connection(index: int) -> None:
        await asyncio.sleep(index / rate)
        async for _ in clients.generate_ticks(testbed, 10):
            await clients.run_connection(testbed.server, port, handler)

    await testbed.capture_traffic(*map(hold_connection, range(connections)), *others)


@family("dos", 5)
async def ab_flood(testbed: Testbed) -> CaptureSpec:
    rng = testbed.rng
    testbed.build_network(round_trip=rng.round_robin(0, 0.15, 0.03, 0.08, 0.005))
    testbed.limit_bandwidth(rng.log_uniform_int(5e6, 40e6))  # otherwise ab finishes within 1 s
    await services.start_web_server(testbed, port := rng.choose_port(80, 8080))
    body = services.create_sparse_file("body", rng.log_uniform_int(50, 3000))
    page = f"/{rng.choose(250, 612, 4000, 11000)}"
    options, path = rng.round_robin(("", page), ("-k", page), (f"-p {body}", "/login"), ("", page), ("-k", page))
    options = f"-n {12000 if '-k' in options else 3000} -c {rng.log_uniform_int(20, 300)} {options}"
    await testbed.capture_traffic(
        testbed.run("ab", "-q", "-r", *options.split(), testbed.build_url("http", port, path), may_fail=True)
    )
    return testbed.build_spec(f"ab {options.strip()} {path}", connections=20, requests=1000, replies=1000)


@family("dos", 8)
async def http_flood(testbed: Testbed) -> CaptureSpec:
    """Random URLs and headers that defeat a cache, from one host or a small botnet."""
    rng = testbed.rng
    testbed.build_network(clients=rng.round_robin(1, 1, 1, 8, 1, 1, 60, 1))
    tls = rng.round_robin(False, False, False, False, True)
    await services.start_web_server(testbed, port := rng.choose_port(443 if tls else 80), tls=tls)
    requests_per_connection, body = (
        rng.round_robin(1, 1, 5, 1, 3, 50, 2, 1),
        rng.choose(0, 0, rng.log_uniform_int(50, 2000)),
    )
    page = "/login" if body else rng.choose("/612", "/4000", "/11000", "/missing")
    workers, rate = max(rng.log_uniform_int(10, 300), len(testbed.clients)), rng.log_uniform_int(40, 500)
    keep_alive, linger, reset = (
        requests_per_connection > 1 or rng.bernoulli(0.5),
        rng.choose(0, 0, 2),
        rng.bernoulli(0.3),
    )
    testbed.duration_seconds = min(testbed.duration_seconds, max(10, 3000 // rate))

    async def handler(connection: Connection) -> None:
        if reset:
            connection.reset_on_close()
        for _ in range(requests_per_connection):
            path = f"{page}?{rng.randbytes(rng.randint(2, 12)).hex()}"
            await connection.request_http(
                path, headers=clients.build_browser_headers(testbed), body=body, keep_alive=keep_alive
            )
            await asyncio.sleep(workers / rate if requests_per_connection > 1 else linger * workers / 300)

    await _run_connection_workers(testbed, port, handler, workers, workers / rate, tls)
    description = f"{'POST' if body else 'GET'} flood by {workers} workers"
    description += f", {requests_per_connection} a connection, up to {rate} a second"
    return testbed.build_spec(description + " over TLS" * tls, connections=10, requests=300, replies=300)


@family("dos", 4)
async def connection_exhaustion(testbed: Testbed) -> CaptureSpec:
    """Idle connections that send no data. Pings from another client advance the capture's timestamps."""
    testbed.build_network(clients=2)
    testbed.duration_seconds += 20
    ping = testbed.run(
        "fping", "-q", "-S", testbed.clients.pop(), "-c", testbed.duration_seconds, testbed.server, may_fail=True
    )
    connections, rate = testbed.rng.round_robin(1000, 150, 400, 80), testbed.rng.log_uniform_int(20, 400)
    port, start = testbed.rng.round_robin(
        (80, services.start_web_server), (1883, services.start_mqtt_broker), (502, emulators.start_modbus_server)
    )
    await start(testbed, port)
    await _hold_connections(testbed, port, lambda connection: connection.reader.read(), connections, rate, ping)
    return testbed.build_spec(f"{connections} silent connections to port {port}, {rate} a second", connections=80)


@family("dos", 6)
async def mqtt_modbus_flood(testbed: Testbed) -> CaptureSpec:
    rng = testbed.rng
    testbed.build_network()
    is_mqtt, requests_per_connection = rng.round_robin(True, False), rng.round_robin(1, 1, 2000, 2000, 20, 0)
    port = rng.choose_port(1883 if is_mqtt else 502)
    await (services.start_mqtt_broker if is_mqtt else emulators.start_modbus_server)(testbed, port)
    workers, size = rng.log_uniform_int(10, 100), rng.log_uniform_int(10, 120)
    rate = rng.log_uniform_int(80, 400) if requests_per_connection <= 1 else rng.log_uniform_int(500, 2000)
    testbed.duration_seconds = min(testbed.duration_seconds, (3000 if requests_per_connection <= 1 else 12000) // rate)

    async def handler(connection: Connection) -> None:
        if is_mqtt:
            await connection.mqtt_connect()
        for _ in range(requests_per_connection):
            await (
                connection.mqtt_publish(10 * size, acknowledged=size % 2 == 0)
                if is_mqtt
                else connection.read_modbus_registers(size)
            )
            await asyncio.sleep(workers / rate if requests_per_connection > 1 else 0)

    await _run_connection_workers(testbed, port, handler, workers, workers / rate)
    description = f"{'MQTT' if is_mqtt else 'Modbus'} flood by {workers} workers"
    description += f", {requests_per_connection} requests a connection"
    return testbed.build_spec(f"{description}, up to {rate} a second", connections=10, packets=1500, rate=80)


async def _run_slowhttptest(testbed: Testbed, mode: str, path: str) -> CaptureSpec:
    rng = testbed.rng
    testbed.build_network()
    testbed.duration_seconds = rng.randint(40, 110)
    connections = rng.round_robin(1000, 50, 200, 500)
    capacity, timeout_seconds = rng.choose(4096, 4096, 256), rng.choose(20, 60, 300)
    await services.start_web_server(
        testbed, port := rng.choose_port(80, 8080), connections=capacity, timeout_seconds=timeout_seconds
    )
    options = f"{mode} -c {connections} -r {rng.log_uniform_int(max(10, connections / 10), 300)}"
    options += f" -l {testbed.duration_seconds - 3}"
    await testbed.capture_traffic(
        testbed.run("slowhttptest", "-v", 0, *options.split(), "-u", testbed.build_url("http", port, path))
    )
    return testbed.build_spec(
        f"slowhttptest {options}; nginx takes {capacity} connections", connections=45, long_lived=40
    )


@family("dos", 4)
async def slow_headers(testbed: Testbed) -> CaptureSpec:
    return await _run_slowhttptest(
        testbed, f"-H -i {testbed.rng.choose(2, 5, 10, 15)} -x {testbed.rng.log_uniform_int(4, 64)}", "/612"
    )


@family("dos", 3)
async def slow_body(testbed: Testbed) -> CaptureSpec:
    return await _run_slowhttptest(
        testbed, f"-B -i {testbed.rng.choose(1, 5, 10)} -s 8192 -x {testbed.rng.log_uniform_int(4, 32)}", "/login"
    )


@family("dos", 3)
async def slow_read(testbed: Testbed) -> CaptureSpec:
    window = testbed.rng.choose("-w 10 -y 20", "-w 512 -y 1024")
    return await _run_slowhttptest(
        testbed, f"-X {window} -n {testbed.rng.choose(1, 5)} -z 32 -k {testbed.rng.choose(1, 3)}", "/400000"
    )


@family("dos", 4)
async def slowloris(testbed: Testbed) -> CaptureSpec:
    """An incomplete HTTP request, kept open by one more header at each interval."""
    rng = testbed.rng
    testbed.build_network()
    testbed.duration_seconds = rng.randint(40, 110)
    await services.start_web_server(testbed, port := rng.choose_port(80), timeout_seconds=rng.choose(20, 60, 300))
    connections, interval, headers = (
        rng.round_robin(150, 500, 60, 250),
        rng.choose(3, 10, 15),
        clients.build_browser_headers(testbed),
    )

    async def handler(connection: Connection) -> None:
        connection.writer.write(f"GET /?{rng.randrange(2000)} HTTP/1.1\r\n".encode())
        connection.writer.write(headers.encode())
        async for _ in clients.generate_ticks(testbed, interval):
            connection.writer.write(f"X-a: {rng.randrange(5000)}\r\n".encode())
            await connection.writer.drain()

    await _hold_connections(testbed, port, handler, connections, rng.log_uniform_int(15, 1000))
    return testbed.build_spec(
        f"slowloris with {connections} connections, a header every {interval} s", connections=55, long_lived=50
    )
