from agent.capture.sensor import SILENCE_TIMEOUT_SECONDS, SensorMonitor


def test_monitor_reports_silence_after_timeout_and_recovers_on_first_packet():
    monitor = SensorMonitor(now=0)
    assert monitor.add_sample(1, 0, link_up=True).receiving_packets is None
    silent = monitor.add_sample(SILENCE_TIMEOUT_SECONDS, 0, link_up=True)
    assert (silent.receiving_packets, silent.link_up, silent.packet_rate) == (False, True, 0)
    assert "eth1 has delivered no IP packet" in silent.format_warning("eth1")
    recovered = monitor.add_sample(SILENCE_TIMEOUT_SECONDS + 1, 1, link_up=True)
    assert (recovered.receiving_packets, recovered.format_warning("eth1")) == (True, None)


def test_monitor_reports_link_down_immediately():
    status = SensorMonitor(now=0).add_sample(1, 500, link_up=False)
    assert (status.receiving_packets, status.link_up) == (False, False)
    assert "eth1 is down" in status.format_warning("eth1")


def test_monitor_averages_packet_rate_over_heartbeat_interval():
    monitor = SensorMonitor(now=0)
    rates = [monitor.add_sample(now, 100 * min(now, 50), link_up=True).packet_rate for now in range(1, 71)]
    assert (rates[0], rates[49], rates[59], rates[69]) == (100, 100, 50, 0)
