import base64
import hashlib
import struct
from ipaddress import ip_address

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.flows.community_id import compute_community_id, compute_community_ids
from common.flows.records import FLOW_RECORD

# Computed with Corelight's reference implementation, the communityid package.
TEST_VECTORS = [
    ("66.35.250.204", 80, "128.232.110.120", 34855, 6, -1, -1, "1:LQU9qZlK+B5F3KDmev6m5PMibrg="),
    ("192.0.2.9", 5353, "192.0.2.1", 53, 17, -1, -1, "1:7pvOCOExbp1tgp5y84r0mhR10Yo="),
    ("192.0.2.1", 9, "192.0.2.1", 7, 132, -1, -1, "1:egkjVdMMzzRWhV+Sntf3BAlQGek="),
    ("192.0.2.9", 0, "192.0.2.1", 0, 47, -1, -1, "1:/oouKp97QRvLxcVwftXSvISHXiI="),
    ("192.0.2.9", 0, "192.0.2.1", 0, 1, 8, 0, "1:4mMdwYjCIuP5Ed475nV2s/i0hdQ="),
    ("192.0.2.1", 0, "192.0.2.9", 0, 1, 0, 0, "1:4mMdwYjCIuP5Ed475nV2s/i0hdQ="),
    ("192.0.2.9", 0, "192.0.2.1", 0, 1, 3, 1, "1:gzgX6ZXASSRDkTttRDIftg5zyuc="),
    ("2001:db8::9", 0, "2001:db8::1", 0, 58, 135, 0, "1:MLdGZ7oa6ucabfowNWt0YlIuos0="),
    ("2001:db8::9", 0, "2001:db8::1", 0, 58, 1, 4, "1:ASui7IJLN62GLqSkUY/QjGQPoxA="),
    ("fe80::1", 0, "2001:db8::1", 0, 50, -1, -1, "1:LKJIe5Iv8PeB7cEOfvHrCe6e2Uk="),
]


@pytest.mark.parametrize("vector", TEST_VECTORS)
def test_community_id_matches_reference_implementation(vector):
    src, src_port, dst, *other_fields, expected = vector
    assert compute_community_id(ip_address(src), src_port, ip_address(dst), *other_fields) == expected


@given(st.sampled_from([4, 6]).flatmap(lambda v: st.tuples(*[st.ip_addresses(v=v), st.integers(0, 65535)] * 2)))
def test_community_id_is_sha1_of_sorted_endpoints(endpoints):
    (low, low_port), (high, high_port) = sorted([endpoints[:2], endpoints[2:]])
    digest = hashlib.sha1(bytes(2) + low.packed + high.packed + struct.pack("!BxHH", 6, low_port, high_port)).digest()
    assert compute_community_id(*endpoints, 6) == "1:" + base64.b64encode(digest).decode()


def test_community_id_is_independent_of_batch():
    rng = np.random.default_rng(1)
    records = np.zeros(150, FLOW_RECORD)
    records["src_lo"], records["ip_version"] = rng.integers(0, 1 << 32, 150), rng.choice([4, 6], 150)
    records["protocol"] = rng.choice([6, 47], 150)
    assert (
        compute_community_ids(records)
        == np.vstack([compute_community_ids(records[index : index + 1]) for index in range(150)])
    ).all()
