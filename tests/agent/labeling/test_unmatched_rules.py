import pytest

from agent.store.labeled_flows import FlowStore
from tests.support.scapy_captures import write_datagrams

VALID_LINES = "path,label,attacker_ips,victim_ips\na.pcap,benign,,\na.pcap,worm,10.0.0.5,*\n"


@pytest.fixture
def run_label(tmp_path, ids_agent):
    write_datagrams(tmp_path / "a.pcap", [("10.0.0.5", 5000, "10.0.0.9", 53), ("10.0.0.6", 5000, "10.0.0.9", 53)])

    def run_with_manifest(text, *options):
        (tmp_path / "labels.csv").write_text(text)
        return ids_agent("label", tmp_path / "labels.csv", "--state-dir", tmp_path / "state", *options)

    return run_with_manifest


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_unmatched_rule_rejects_the_whole_import(tmp_path, run_label, options):
    result = run_label(VALID_LINES + "a.pcap,dos,10.0.0.7,*\n", *options)
    assert result.returncode == 1
    assert "labels.csv, line 4: the rule matches no flow" in result.stderr
    with FlowStore(tmp_path / "state") as store:
        assert store.verdict_log.list_verdicts() == []
        assert store.get_budget_usage(1.0) == []


def test_rule_that_matches_only_filtered_out_flows_is_accepted(run_label):
    result = run_label(VALID_LINES, "--host", "10.0.0.6")
    assert result.returncode == 0, result.stderr
