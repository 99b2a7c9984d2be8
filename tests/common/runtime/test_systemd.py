import socket

from common.runtime.systemd import SystemdNotifier


def test_notifier_sends_states_and_rate_limits_watchdog(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "notify"))
    monkeypatch.setenv("WATCHDOG_USEC", "4000000")
    now = 0.0
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as receiver:
        receiver.bind(str(tmp_path / "notify"))
        with SystemdNotifier(clock=lambda: now) as notifier:
            for _ in range(3):
                notifier.ping_watchdog()
                now += 0.5
        assert [receiver.recv(64) for _ in range(4)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1", b"STOPPING=1"]
