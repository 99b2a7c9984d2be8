import gzip
import io
import struct

import pytest

from common.capture.reader import is_capture_file
from common.errors import InvalidDataError
from tests.support.capture_builders import (
    SECOND_US,
    START_US,
    MeteredCapture,
    add_timestamps,
    build_interface_block,
    build_packet_block,
    build_pcap,
    build_pcapng,
    build_pcapng_block,
    build_section_block,
    build_tcp_frame,
    build_udp_frame,
)

TIMED_FRAMES = add_timestamps(
    *map(
        bytes,
        [build_tcp_frame("S"), build_tcp_frame("SA", from_server=True), build_tcp_frame("PA", 301), build_udp_frame(7)],
    ),
    interval_us=250_001,
)
CAPTURES_BY_FORMAT = {
    "pcap": build_pcap(TIMED_FRAMES),
    "pcap, big-endian": build_pcap(TIMED_FRAMES, byte_order=">"),
    "pcap, nanoseconds": build_pcap(TIMED_FRAMES, nanoseconds=True),
    "pcap, big-endian nanoseconds": build_pcap(TIMED_FRAMES, byte_order=">", nanoseconds=True),
    "pcap, with a frame check sequence": build_pcap(TIMED_FRAMES, link_type=0x2400_0001),
    "pcapng": build_pcapng(TIMED_FRAMES),
    "pcapng, big-endian": build_pcapng(TIMED_FRAMES, byte_order=">"),
    "pcapng, two sections": build_pcapng(TIMED_FRAMES[:2]) + build_pcapng(TIMED_FRAMES[2:], byte_order=">"),
}


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 19])
@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("name", CAPTURES_BY_FORMAT)
def test_reader_yields_same_flows_for_every_format(metered, name, compress, chunk_bytes):
    result = metered(compress(CAPTURES_BY_FORMAT[name]), chunk=chunk_bytes)
    expected = [(START_US, 500_002, 301), (START_US + 750_003, 0, 7)]
    assert result.get_values("timestamp", "flow_duration", "totlen_fwd_pkts") == expected
    assert not result.capture.warnings


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_reader_handles_single_byte_reads_from_stdin(monkeypatch, compress):
    class SingleByteStream(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(buffer[:1])

    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BufferedReader(SingleByteStream(compress(CAPTURES_BY_FORMAT["pcapng"]))))
    )
    assert MeteredCapture("-").get_values("totlen_fwd_pkts") == [(301,), (7,)]


def test_is_capture_file_checks_content_and_ignores_extension(tmp_path):
    (tmp_path / "a.csv").write_bytes(gzip.compress(CAPTURES_BY_FORMAT["pcapng"]))
    (tmp_path / "b.pcap").write_text("src_ip,dst_ip\n")
    assert is_capture_file(tmp_path / "a.csv")
    assert not is_capture_file(tmp_path / "b.pcap")


def test_pcapng_link_type_and_time_resolution_are_per_interface(metered):
    seconds, frame = START_US // SECOND_US, bytes(build_udp_frame())
    content = (
        build_section_block()
        + build_interface_block(1, 9)
        + build_interface_block(101, 3)
        + build_interface_block(1, 0x80 | 10, offset_seconds=seconds)
    )
    content += build_packet_block(START_US * 1000 + 999, frame, 0) + build_packet_block(
        seconds * 1000 + 1, frame[14:], 1
    )
    content += (
        build_pcapng_block(5, bytes(12))
        + build_pcapng_block(0x0BAD, bytes(700_000))
        + build_packet_block(512, frame, 2)
    )
    content += (
        build_section_block()
        + build_interface_block(101, 12, offset_seconds=seconds)
        + build_packet_block(2 * 10**12, frame[14:], 0)
    )
    result = metered(content)
    assert result.get_values("timestamp", "tot_fwd_pkts", "flow_iat_min", "flow_iat_max") == [
        (START_US, 4, 1000, 1_500_000)
    ]


def test_pcapng_parser_reads_simple_and_obsolete_packet_blocks(metered):
    frame = bytes(build_udp_frame(3))
    obsolete_header = struct.pack("<HH4I", 0, 0, *divmod(START_US, 1 << 32), len(frame), len(frame))
    content = (
        build_section_block()
        + build_interface_block()
        + build_pcapng_block(2, obsolete_header + frame)
        + build_pcapng_block(3, struct.pack("<I", len(frame)) + frame)
    )
    assert metered(content).get_values("timestamp", "totlen_fwd_pkts") == [(START_US, 6)]


@pytest.mark.parametrize("build_capture", [build_pcap, build_pcapng])
def test_reader_accepts_capture_without_packets(metered, build_capture):
    assert metered(build_capture([])).flows == []


@pytest.mark.parametrize("timed_frames", [TIMED_FRAMES, []], ids=["packets", "none"])
@pytest.mark.parametrize("build_capture", [build_pcap, build_pcapng])
def test_reader_error_names_unsupported_link_type(metered, build_capture, timed_frames):
    with pytest.raises(InvalidDataError, match="unsupported link type 253"):
        metered(build_capture(timed_frames, link_type=253))


def test_reader_warns_if_only_some_interfaces_are_unsupported(metered):
    result = metered(build_pcapng(TIMED_FRAMES) + build_interface_block(189) + build_packet_block(START_US, b"usb", 1))
    assert (len(result.flows), result.skipped_counts) == (2, {"unsupported link type": 1})
    assert "189" in result.capture.warnings[0]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "is empty"),
        (gzip.compress(b""), "is empty"),
        (b"hello, world\n", "not a capture"),
        (b"\xd4", "not a capture"),
        (b"\x1f\x8bnonsense and more", "corrupt gzip"),
        (CAPTURES_BY_FORMAT["pcap"][:10], "truncated within its header"),
        (CAPTURES_BY_FORMAT["pcapng"][:10], "truncated within its header"),
        (CAPTURES_BY_FORMAT["pcapng"][:12] + b"\x02" + CAPTURES_BY_FORMAT["pcapng"][13:], "pcapng version 2"),
        (
            CAPTURES_BY_FORMAT["pcapng"][:24] + b"\xff" + CAPTURES_BY_FORMAT["pcapng"][25:],
            "a block's length is invalid",
        ),
        (build_section_block() + build_packet_block(0, b"frame"), "has no description block"),
        (build_section_block() + build_interface_block(resolution=30), "time resolution"),
        (build_pcap([]) + b"\xff" * 40, "captured length exceeds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reader_error_names_file_and_cause(metered, content, expected_message):
    with pytest.raises(InvalidDataError, match=f"capture.* {expected_message}"):
        metered(content)


@pytest.mark.parametrize("build_capture", [build_pcap, build_pcapng])
def test_truncation_at_any_offset_yields_earlier_packets_and_warning(metered, build_capture):
    complete_capture = build_capture(TIMED_FRAMES)
    for size in range(len(build_capture(TIMED_FRAMES[:3])) + 1, len(complete_capture)):
        result = metered(complete_capture[:size])
        assert result.get_values("tot_fwd_pkts", "tot_bwd_pkts") == [(2, 1)]
        assert "truncated" in result.capture.warnings[0]
        result.capture.raise_for_error()


def test_truncated_gzip_yields_earlier_packets_and_warning(metered):
    result = metered(gzip.compress(build_pcap(TIMED_FRAMES), compresslevel=0)[:-20])
    assert result.capture.counters["metered"] == 3
    assert "truncated" in result.capture.warnings[0]


@pytest.mark.parametrize(
    "content",
    [
        build_pcap(TIMED_FRAMES) + b"\xff" * 40,
        build_pcapng(TIMED_FRAMES) + b"\xff" * 40,
        gzip.compress(build_pcap(TIMED_FRAMES))[:-8] + bytes(8),
    ],
    ids=["pcap", "pcapng", "gzip"],
)
def test_corruption_yields_earlier_packets_and_deferred_error(metered, content):
    result = metered(content)
    assert len(result.flows) == 2
    with pytest.raises(InvalidDataError, match="corrupt after packet 4"):
        result.capture.raise_for_error()


@pytest.mark.parametrize("extra_header_bytes", [8, 12])
def test_pcap_parser_detects_record_header_size_of_modified_format(metered, extra_header_bytes):
    content = struct.pack("<IHHiIII", 0xA1B2CD34, 2, 4, 0, 0, 65535, 1)
    for timestamp, frame in TIMED_FRAMES:
        content += struct.pack("<4I", *divmod(timestamp, SECOND_US), len(frame), len(frame))
        content += bytes(extra_header_bytes) + frame
    assert metered(content).get_values("timestamp", "totlen_fwd_pkts") == [(START_US, 301), (START_US + 750_003, 7)]
