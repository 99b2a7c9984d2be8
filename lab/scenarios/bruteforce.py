"""Password guessing against the sandbox's temporary account. The service's log must show the failed logins."""

from collections.abc import Awaitable, Callable

from lab import clients, emulators, services
from lab.scenario import CaptureSpec, family
from lab.services import USER
from lab.testbed import Testbed

SSH_FAILURE_PATTERN = "Failed password|Bad password"


def _generate_password(testbed: Testbed) -> str:
    return testbed.rng.randbytes(8).hex()[: testbed.rng.randint(4, 14)]


async def _run_hydra(
    testbed: Testbed, port: int, module: str, max_guesses: int, failure_pattern: str, path: str = ""
) -> CaptureSpec:
    tasks, guesses = (
        testbed.rng.round_robin(16, 4, 1, 8, 2),
        testbed.rng.log_uniform_int(max(30, max_guesses / 10), max_guesses),
    )
    testbed.duration_seconds += 20 if module.startswith("http") else 110 if tasks <= 2 else 50
    wordlist = services.write_file("guesses", *(_generate_password(testbed) for _ in range(guesses)))
    target = testbed.build_url(module, port, path)
    await testbed.capture_traffic(
        testbed.run(
            "hydra", f"-{testbed.ip_version}", "-I", "-l", USER, "-P", wordlist, "-t", tasks, target, may_fail=True
        )
    )
    testbed.require_logged(failure_pattern, 10)
    return testbed.build_spec(f"hydra {module} with {tasks} tasks, up to {guesses} guesses", connections=1, requests=10)


async def _guess_sequentially(
    testbed: Testbed, name: str, attempt: Callable[[], Awaitable[None]], failure_pattern: str
) -> CaptureSpec:
    guesses, interval = testbed.rng.round_robin(12, 30, 60, 20), testbed.rng.round_robin(10, 4, 0.5, 10)
    testbed.duration_seconds = 220

    async def guess_passwords() -> None:
        async for attempt_index in clients.generate_ticks(testbed, interval, jitter=0.3):
            await attempt()
            if attempt_index + 1 == guesses:
                return

    await testbed.capture_traffic(guess_passwords())
    testbed.require_logged(failure_pattern, 10)
    return testbed.build_spec(f"{name}, up to {guesses} connections {interval} s apart", connections=10, replies=10)


@family("bruteforce", 6)
async def hydra_ssh(testbed: Testbed) -> CaptureSpec:
    testbed.build_network()
    await services.start_ssh_server(
        testbed, port := testbed.rng.choose_port(22), dropbear=testbed.rng.round_robin(False, False, False, True)
    )
    return await _run_hydra(testbed, port, "ssh", 400, SSH_FAILURE_PATTERN)


@family("bruteforce", 4)
async def hydra_ftp(testbed: Testbed) -> CaptureSpec:
    testbed.build_network()
    await services.start_ftp_server(testbed, port := testbed.rng.choose_port(21))
    return await _run_hydra(testbed, port, "ftp", 800, "FAIL LOGIN")


@family("bruteforce", 4)
async def hydra_telnet(testbed: Testbed) -> CaptureSpec:
    testbed.build_network()
    await emulators.start_telnet_server(testbed, port := testbed.rng.choose_port(23, 23, 2323))
    return await _run_hydra(testbed, port, "telnet", 600, "telnet: rejected")


@family("bruteforce", 3)
async def hydra_http_basic(testbed: Testbed) -> CaptureSpec:
    testbed.build_network()
    await services.start_web_server(testbed, port := testbed.rng.choose_port(80, 8080))
    return await _run_hydra(testbed, port, "http-get", 2500, "password mismatch", "/private")


@family("bruteforce", 3)
async def hydra_http_form(testbed: Testbed) -> CaptureSpec:
    testbed.build_network()
    await services.start_web_server(testbed, port := testbed.rng.choose_port(80, 8080))
    return await _run_hydra(
        testbed, port, "http-post-form", 1200, "POST /login", "/login:user=^USER^&pass=^PASS^:Login failed"
    )


@family("bruteforce", 6)
async def ssh_guessing(testbed: Testbed) -> CaptureSpec:
    testbed.build_network()
    await services.start_ssh_server(
        testbed, port := testbed.rng.choose_port(22), dropbear=testbed.rng.round_robin(False, False, True)
    )
    options = clients.configure_ssh_client(testbed, "not-the-password", prompt_count=testbed.rng.choose(1, 1, 3))
    return await _guess_sequentially(
        testbed,
        "the ssh client",
        lambda: testbed.run("ssh", *options, "-p", port, testbed.server, "true", may_fail=True),
        SSH_FAILURE_PATTERN,
    )


@family("bruteforce", 3)
async def ftp_guessing(testbed: Testbed) -> CaptureSpec:
    testbed.build_network()
    await services.start_ftp_server(testbed, port := testbed.rng.choose_port(21))

    async def attempt() -> None:
        await testbed.run(
            "tnftp",
            "-n",
            testbed.server,
            port,
            stdin=f"user {USER} {_generate_password(testbed)}\nquit\n",
            may_fail=True,
        )

    return await _guess_sequentially(testbed, "the ftp client", attempt, "FAIL LOGIN")


@family("bruteforce", 2)
async def telnet_guessing(testbed: Testbed) -> CaptureSpec:
    testbed.build_network()
    await emulators.start_telnet_server(testbed, port := testbed.rng.choose_port(23, 2323))
    return await _guess_sequentially(
        testbed,
        "a Telnet script",
        lambda: clients.run_connection(
            testbed.server,
            port,
            lambda connection: connection.telnet_login(USER, _generate_password(testbed), b"incorrect"),
        ),
        "telnet: rejected",
    )


@family("bruteforce", 4)
async def mqtt_guessing(testbed: Testbed) -> CaptureSpec:
    testbed.build_network()
    await services.start_mqtt_broker(testbed, port := testbed.rng.choose_port(1883))
    tasks, rate = testbed.rng.round_robin((1, 1), (1, 15), (16, 60), (4, 5))

    async def guess_passwords() -> None:
        async for _ in clients.generate_ticks(testbed, tasks / rate, jitter=0.2):
            await clients.run_connection(
                testbed.server, port, lambda connection: connection.mqtt_connect(USER, _generate_password(testbed))
            )

    await testbed.capture_traffic(*(guess_passwords() for _ in range(tasks)))
    testbed.require_logged("not authorised", 12)
    return testbed.build_spec(f"MQTT guessing with {tasks} tasks, up to {rate} a second", connections=12, replies=12)


@family("bruteforce", 3)
async def http_guessing(testbed: Testbed) -> CaptureSpec:
    """A script that reuses its connections, as an HTTP library does."""
    testbed.build_network()
    tasks, rate, tls = testbed.rng.round_robin((1, 3, False), (8, 40, True), (4, 15, False))
    await services.start_web_server(testbed, port := testbed.rng.choose_port(443 if tls else 80), tls=tls)
    headers = clients.build_browser_headers(testbed)

    async def guess_passwords(connection: clients.Connection) -> None:
        async for _ in clients.generate_ticks(testbed, tasks / rate, jitter=0.2):
            await connection.request_http(
                "/login", headers=headers, body=len(f"user={USER}&pass={_generate_password(testbed)}")
            )

    async def stay_connected() -> None:
        async for _ in clients.generate_ticks(testbed, 1):
            await clients.run_connection(testbed.server, port, guess_passwords, tls=tls)

    await testbed.capture_traffic(*(stay_connected() for _ in range(tasks)))
    testbed.require_logged("POST /login", 30)
    return testbed.build_spec(
        f"form guessing over {tasks} kept connections, up to {rate} a second", requests=30, replies=30
    )


@family("bruteforce", 6)
async def other_guessers(testbed: Testbed) -> CaptureSpec:
    """medusa, ncrack and nmap's scripts, each against SSH and FTP."""
    testbed.build_network(ipv6=0)
    testbed.duration_seconds += 70
    service, port, failure_pattern = testbed.rng.round_robin(
        ("ssh", 22, SSH_FAILURE_PATTERN), ("ftp", 21, "FAIL LOGIN")
    )
    await (services.start_ssh_server(testbed, port) if service == "ssh" else services.start_ftp_server(testbed, port))
    users, tasks = services.write_file("users", USER), testbed.rng.choose(2, 4, 8)
    wordlist = services.write_file(
        "guesses", *(_generate_password(testbed) for _ in range(testbed.rng.log_uniform_int(60, 400)))
    )
    command = testbed.rng.round_robin(
        f"medusa -M {service} -U {users} -P {wordlist} -t {tasks} -h",
        f"ncrack -p {service} -U {users} -P {wordlist} -g CL={tasks}",
        f"nmap -n -Pn -sT -p {port} --script {service}-brute --script-args userdb={users},passdb={wordlist}",
    ).split()
    await testbed.capture_traffic(testbed.run(*command, testbed.server, may_fail=True))
    testbed.require_logged(failure_pattern, 10)
    return testbed.build_spec(f"{command[0]} against {service}", connections=2, requests=10)
