from common.cli.progress import track_progress
from common.flows.capture_stats import format_capture_stats


def test_capture_stats_sum_packets_and_omit_zero_counters():
    packet_counters, flow_counters = (
        {"metered": 1500, "not IP": 2, "malformed": 0},
        {"flows": 1, "late packets": 3, "evicted": 0},
    )
    assert (
        format_capture_stats(packet_counters, flow_counters)
        == "1,502 packets: 1,500 metered, 2 skipped (not IP); 1 flow; 3 late packets"
    )


def test_progress_is_logged_every_ten_seconds_without_terminal(tmp_path, capsys):
    (path := tmp_path / "big").write_bytes(bytes(2_000_000))
    with track_progress(path, clock=iter([0, 9, 10, 19, 21]).__next__) as report_progress:
        for position in range(500_000, 2_000_001, 500_000):
            report_progress(position)
    assert capsys.readouterr().err == f"{path}: 50% of 2 MB, 10 s\n{path}: 100% of 2 MB, 21 s\n"
