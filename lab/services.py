"""Starts Debian's daemons in the sandbox's work directory, with one temporary account."""

import os
from pathlib import Path

from lab.network import run_command
from lab.testbed import LOG_PATH, Testbed

USER, PASSWORD = "operator", "only-in-the-lab"
WORK_DIRECTORY = LOG_PATH.parent
HOME_DIRECTORY = WORK_DIRECTORY / "home"
PAGE_SIZES = (60, 250, 612, 1500, 4000, 11000, 30000, 90000, 400000)  # the web server has each at /SIZE


def write_file(name: str, *lines: str) -> Path:
    path = WORK_DIRECTORY / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def create_sparse_file(name: str, size: int) -> Path:
    os.truncate(path := write_file(name), size)
    return path


async def start_web_server(
    testbed: Testbed, port: int, *, tls: bool = False, connections: int = 4096, timeout_seconds: int = 60
) -> None:
    """Start nginx with static pages, basic authentication at /private, and a form at /login that rejects all."""
    for size in PAGE_SIZES:
        create_sparse_file(f"www/{size}", size)
    create_sparse_file("www/private", 900)
    users = write_file("htpasswd", f"{USER}:{{PLAIN}}{PASSWORD}")
    failure_body = "Login failed" + "." * testbed.rng.log_uniform_int(20, 3500)
    ssl_option = certificate = ""
    if tls:
        key = testbed.rng.choose("rsa:2048", "ec -pkeyopt ec_paramgen_curve:P-256")
        run_command(*f"openssl req -x509 -nodes -subj /CN=lab.test -newkey {key} -keyout tls.key -out tls.crt".split())
        ssl_option = "ssl"
        certificate = (
            f"ssl_certificate tls.crt; ssl_certificate_key tls.key; ssl_protocols TLSv1.{testbed.rng.choose(2, 3)};"
        )
    temp_path_directives = [
        f"{module}_temp_path {module};" for module in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    ]
    config = write_file(
        "nginx.conf",
        f"daemon off; master_process off; user root; pid nginx.pid; events {{ worker_connections {connections}; }}",
        "http {",
        *temp_path_directives,
        "client_max_body_size 100m;",
        f"access_log {LOG_PATH}; log_not_found off;",
        f"client_header_timeout {timeout_seconds}; client_body_timeout {timeout_seconds};",
        f"keepalive_timeout {testbed.rng.choose(15, 65, 75)}; keepalive_requests {testbed.rng.choose(100, 1000)};",
        f"server {{ listen [::]:{port} ipv6only=off {ssl_option}; {certificate} root www;",
        f"  location /private {{ auth_basic lab; auth_basic_user_file {users}; }}",
        "  location /login { proxy_pass http://unix:/run/lab/form; }",  # a proxy waits for the whole body
        "}",
        f"server {{ listen unix:/run/lab/form; access_log off; return 200 '{failure_body}'; }}",
        "}",
    )
    await testbed.start_daemon(port, "nginx", "-p", WORK_DIRECTORY, "-e", "stderr", "-c", config)


async def start_ssh_server(testbed: Testbed, port: int, *, dropbear: bool = False) -> None:
    _make_account(testbed)
    key_type = testbed.rng.choose("ed25519", "ecdsa")
    key = WORK_DIRECTORY / "host-key"
    if dropbear:
        run_command("dropbearkey", "-t", key_type, "-f", key)
        await testbed.start_daemon(port, "dropbear", "-F", "-E", "-r", key, "-p", port)
        return
    run_command("ssh-keygen", "-q", "-N", "", "-t", key_type, "-f", key)
    Path("/run/sshd").mkdir()
    config = write_file(
        "sshd.conf",
        f"Port {port}",
        f"HostKey {key}",
        "MaxStartups 100",
        "UsePAM yes",
        "KbdInteractiveAuthentication no",
        "Subsystem sftp internal-sftp",
    )
    await testbed.start_daemon(port, "sshd", "-D", "-e", "-f", config)


async def start_ftp_server(testbed: Testbed, port: int) -> None:
    _make_account(testbed)
    (empty := WORK_DIRECTORY / "empty").mkdir()
    min_passive_port = testbed.rng.randint(30001, 50000)
    config = write_file(
        "vsftpd.conf",
        *(["listen=NO", "listen_ipv6=YES"] if testbed.ip_version == 6 else ["listen=YES"]),
        f"listen_port={port}",
        f"pasv_min_port={min_passive_port}",
        f"pasv_max_port={min_passive_port + testbed.rng.choose(100, 1000, 15000)}",
        f"delay_failed_login={testbed.rng.choose(0, 1, 1, 1, 1)}",
        f"max_login_fails={testbed.rng.choose(1, 3, 3, 3, 10)}",
        f"secure_chroot_dir={empty}",
        f"vsftpd_log_file={LOG_PATH}",
        *(f"{option}=YES" for option in ("local_enable", "write_enable", "xferlog_enable")),
        *(f"{option}=NO" for option in ("anonymous_enable", "seccomp_sandbox", "isolate", "isolate_network")),
    )
    await testbed.start_daemon(port, "vsftpd", config)


async def start_mqtt_broker(testbed: Testbed, port: int) -> None:
    run_command("mosquitto_passwd", "-b", "-c", users := WORK_DIRECTORY / "mqtt-users", USER, PASSWORD)
    config = write_file(
        "mosquitto.conf", "user root", f"listener {port}", f"password_file {users}", "allow_anonymous true"
    )
    await testbed.start_daemon(port, "mosquitto", "-c", config)


async def start_dns_server(testbed: Testbed) -> None:
    """Start dnsmasq, which resolves every name under `test` and forwards no query."""
    options = "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/#/"
    await testbed.start_daemon(
        53, "dnsmasq", *options.split(), "--address=/test/192.0.2.80", "--address=/test/2001:db8::80"
    )


def _make_account(testbed: Testbed) -> None:
    """Bind-mount the lab's account files over the host's. The mounts exist only in this sandbox."""
    HOME_DIRECTORY.mkdir(exist_ok=True)
    os.chown(HOME_DIRECTORY, 2000, 2000)
    digest = run_command("openssl", "passwd", "-1", PASSWORD).strip()  # MD5-crypt minimizes CPU time per guess
    delay_option = testbed.rng.choose("", "", "", "", "nodelay")  # PAM waits about 2 s after a wrong password
    write_file("passwd", "root:x:0:0::/:/bin/sh", f"{USER}:x:2000:2000::{HOME_DIRECTORY}:/bin/sh", *_DAEMON_ACCOUNTS)
    write_file("shadow", f"{USER}:{digest}:19000:0:99999:7:::")
    write_file("pam.d/other", f"auth required pam_unix.so {delay_option}", *_PAM_PERMITS)
    for name in "passwd", "shadow", "pam.d":
        run_command("mount", "--bind", WORK_DIRECTORY / name, f"/etc/{name}")


_DAEMON_ACCOUNTS = [f"{name}:x:65534:65534::/:/bin/false" for name in ("nobody", "sshd")]
_PAM_PERMITS = [f"{step} required pam_permit.so" for step in ("account", "session")]
