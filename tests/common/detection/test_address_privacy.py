"""Under a secret seed, what a gateway discloses has the same distribution for any addresses."""

import dataclasses
import random
from collections import Counter

import numpy as np
import pytest

from agent.fleet.redaction import build_incident_report
from common.detection import pipeline as pipeline_module
from common.detection.pipeline import DetectionPipeline
from common.model.artifact import Model
from common.packets.records import ICMP, SYN, TCP, UDP
from tests.support import packet_scenarios

SCANNER = "192.0.2.5"
SEEDS = [random.Random(index).getrandbits(64) for index in range(120)]


@pytest.fixture(scope="module")
def model():
    return Model.load()


def make_sweep(prefix, host_count=254):
    hosts = range(1, host_count + 1)
    return packet_scenarios.merge_packets(
        packet_scenarios.make_packet(host / 100, (SCANNER, 50123), (f"{prefix}{host}", 23), SYN) for host in hosts
    )


def detect_incidents(model, packets, seed):
    pipeline = DetectionPipeline(model, seed=seed)
    return pipeline.process_packets(packets) + pipeline.flush()


def get_disclosed_fields(model, packets, seed):
    """Return the reports under `share: hidden`, without the id, which is a SHA-256 hash over the seed."""
    reports = (
        build_incident_report(dataclasses.asdict(each), "hidden", b"")
        for each in detect_incidents(model, packets, seed)
    )
    return [each.model_dump(exclude={"id"}) for each in reports]


def get_host_estimate(model, packets, seed):
    return int(get_disclosed_fields(model, packets, seed)[-1]["evidence"].split("about ")[1].split()[0])


@pytest.mark.parametrize("other_prefix", ["10.0.2.", "192.168.77.", "2001:db8::"])
def test_host_estimates_have_one_distribution_for_two_subnets(model, other_prefix):
    sweeps = make_sweep("10.0.1."), make_sweep(other_prefix)
    estimates = np.array([[get_host_estimate(model, sweep, seed) for seed in SEEDS] for sweep in sweeps])
    cumulative = (estimates[:, :, None] <= np.unique(estimates)).mean(axis=1)
    # The two-sample Kolmogorov-Smirnov test at a significance level of 0.001.
    assert np.abs(cumulative[0] - cumulative[1]).max() < 1.95 * np.sqrt(2 / len(SEEDS))
    assert estimates.mean() == pytest.approx(254, rel=0.01)
    assert 0 < estimates.std() < 0.02 * 254


def test_replaying_candidates_without_the_seed_does_not_identify_the_subnet(model):
    prefixes = [f"10.0.{index}." for index in range(16)]

    def compute_fingerprint(prefix, seed):
        return np.array([get_host_estimate(model, make_sweep(prefix, count), seed) for count in range(134, 255, 24)])

    candidates = np.array([compute_fingerprint(prefix, 0) for prefix in prefixes])
    observed = map(compute_fingerprint, prefixes, SEEDS)
    guesses = [np.abs(candidates - fingerprint).sum(axis=1).argmin() for fingerprint in observed]
    assert np.count_nonzero(guesses == np.arange(len(prefixes))) <= 5  # 1 is expected by chance


def make_random_traffic(rng):
    """Packets among a few hosts in strict rotation, so that hosts tie, or among many, so that counts are estimated."""
    packet_count = 2400
    packets = packet_scenarios.merge_packets(
        [packet_scenarios.make_packet(0, ("10.0.0.0", 1024), ("10.1.0.0", 80))] * packet_count
    )
    indices = np.arange(packet_count)
    for field in ("src_lo", "dst_lo", "src_port", "dst_port"):
        packets[field] += (indices % rng.choice([1, 2, 2, 4, 200])).astype(packets[field].dtype)
    protocol = rng.choice([TCP, TCP, UDP, ICMP])
    packets["protocol"], packets["flags"] = protocol, rng.choice([SYN, 0x18]) * (protocol == TCP)
    packets["icmp_type"] = packets["icmp_code"] = 8 if protocol == ICMP else -1
    packets["payload"] = rng.choice([0, 100])
    packets["time"] += indices * rng.choice([100, 2000])
    return packets


def test_addresses_affect_reports_only_through_their_keyed_hashes(model, monkeypatch):
    """Renumber the hosts in reverse order, and give each the hashes that it had. No disclosed field may change."""
    zero_threshold_model = dataclasses.replace(model, aggregate_detector=model.aggregate_detector | {"threshold": 0.0})
    hash_addresses, kind_counts = pipeline_module.hash_addresses, Counter()

    def renumber_hosts(records):
        renumbered = records.copy()
        for field in ("src_lo", "dst_lo"):
            renumbered[field] ^= np.uint64(0x00FF_FFFF)
        return renumbered

    def hash_original_addresses(observations, hash_keys):
        original = renumber_hosts(observations)
        hash_addresses(original, hash_keys)
        observations[:] = renumber_hosts(original)

    for seed in SEEDS[:60]:
        packets = make_random_traffic(np.random.default_rng(seed))
        expected = get_disclosed_fields(zero_threshold_model, packets, seed)
        with monkeypatch.context() as patch:
            patch.setattr(pipeline_module, "hash_addresses", hash_original_addresses)
            assert get_disclosed_fields(zero_threshold_model, renumber_hosts(packets), seed) == expected
        kind_counts.update(each["kind"] for each in expected)
    assert {"portscan", "ddos", "dos"} <= kind_counts.keys()


def test_keyed_incidents_do_not_depend_on_batch_size(model):
    packets = packet_scenarios.merge_packets(
        packet_scenarios.generate_spoofed_flood("10.0.0.9", 3000),
        packet_scenarios.generate_port_scan(SCANNER, "10.0.0.7", 300),
    )
    pipeline = DetectionPipeline(model, seed=SEEDS[0])
    incidents = [
        each for batch in np.array_split(packets, 37) for each in pipeline.process_packets(batch)
    ] + pipeline.flush()
    assert len(incidents) == 4
    assert incidents == detect_incidents(model, packets, SEEDS[0])


def test_ids_and_unkeyed_estimates_match_release_0_1_0(model):
    sweep = make_sweep("10.0.1.")
    assert detect_incidents(model, sweep, 0)[-1].evidence == "TCP port 23 on about 256 hosts in 3 s, 100% unanswered"
    assert [detect_incidents(model, sweep, seed)[-1].id for seed in (0, 12345)] == [
        "c57021c6f9273199",
        "af65f0ce3b64cd30",
    ]
