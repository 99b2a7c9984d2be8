import numpy as np
import pytest

from agent.store.bloom_filter import BloomFilter


def test_bloom_filter_has_no_false_negatives_and_the_theoretical_false_positive_rate(monkeypatch):
    monkeypatch.setattr("agent.store.bloom_filter.FILTER_SIZE_BITS", 1 << 20)
    members, non_members = np.random.default_rng(0).integers(-(1 << 63), (1 << 63) - 1, (2, 100_000))
    original = BloomFilter(None)
    original.add_fingerprints(members)
    restored = BloomFilter(original.to_bytes())
    assert restored.contains_fingerprints(members).all()
    expected_rate = (1 - np.exp(-4 * len(members) / 2**20)) ** 4
    assert restored.contains_fingerprints(non_members).mean() == pytest.approx(expected_rate, rel=0.15)
