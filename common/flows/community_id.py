"""Community ID (version 1, seed 0): the flow hash that joins fedids records to those of Suricata and Zeek.

The specification is at https://github.com/corelight/community-id-spec. SHA-1 (FIPS 180-4) and Base64 are compiled
here because one hashlib call per flow would cost more than the rest of the flow's record.
"""

import string

import numpy as np
from numpy.typing import NDArray

from common.flows.records import FLOW_RECORD
from common.jit.decorators import jit_function, jit_inline, jit_kernel
from common.packets.addresses import IpAddress, split_address
from common.packets.records import ICMP, ICMP6, SCTP, TCP, UDP, Record, RecordArray

COMMUNITY_ID_LENGTH = 30
WordArray = NDArray[np.uint32]

_BASE64_ALPHABET = np.frombuffer(
    (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode(), np.uint8
)
_SHA1_INITIAL_STATE = np.array([0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0], np.uint32)
_LANE_COUNT = 64  # flows hashed in parallel, so that each SHA-1 step is a loop that the compiler vectorizes


def _build_counterpart_table(*pairs: tuple[int, int]) -> NDArray[np.int16]:
    """Map each ICMP request type to its reply type and the reverse. One-way types map to -1."""
    table = np.full(256, -1, np.int16)
    for request, reply in pairs:
        table[request], table[reply] = reply, request
    return table


_ICMP_COUNTERPARTS = _build_counterpart_table((8, 0), (13, 14), (15, 16), (10, 9), (17, 18))
_ICMP6_COUNTERPARTS = _build_counterpart_table((128, 129), (130, 131), (133, 134), (135, 136), (139, 140), (144, 145))


@jit_inline
def _write_message_block(record: Record, words: WordArray, lane: int) -> None:
    """Write the padded SHA-1 block of `record` to `words[:16, lane]`.

    The message is the seed, the addresses, the protocol, a zero byte and the ports, with the smaller endpoint first.
    """
    src_port, dst_port, is_one_way = np.int64(record.src_port), np.int64(record.dst_port), False
    has_ports = record.protocol in (TCP, UDP, SCTP)
    if record.protocol in (ICMP, ICMP6) and record.icmp_type >= 0:
        src_port = np.int64(record.icmp_type) & 0xFF
        counterpart = (_ICMP_COUNTERPARTS if record.protocol == ICMP else _ICMP6_COUNTERPARTS)[src_port]
        has_ports, is_one_way = True, counterpart < 0
        dst_port = np.int64(record.icmp_code) if is_one_way else counterpart
    first, second = (record.src_hi, record.src_lo, src_port), (record.dst_hi, record.dst_lo, dst_port)
    if not is_one_way and second < first:
        first, second = second, first

    word_count, carry = 0, np.int64(0)  # the 16-bit seed shifts all that follows by half a word
    for endpoint in (first, second):
        for word_index in range(3 if record.ip_version == 4 else 0, 4):
            word = np.int64(endpoint[0] if word_index < 2 else endpoint[1]) >> (0 if word_index & 1 else 32)
            words[word_count, lane] = carry << 16 | word >> 16 & 0xFFFF
            word_count, carry = word_count + 1, word & 0xFFFF
    words[word_count, lane] = carry << 16 | np.int64(record.protocol) << 8
    word_count += 1
    if has_ports:
        words[word_count, lane] = first[2] << 16 | second[2]
        word_count += 1
    words[word_count, lane] = 1 << 31
    for padding_index in range(word_count + 1, 15):
        words[padding_index, lane] = 0
    words[15, lane] = 32 * word_count


@jit_inline
def _rotate_left(word: int, bit_count: int) -> np.uint32:
    return np.uint32(np.uint32(word) << bit_count | np.uint32(word) >> 32 - bit_count)


@jit_function
def _compute_sha1(words: WordArray, state: WordArray) -> None:
    """Hash the block in `words[:16]` into `state`, for every lane. `words[16:80]` receives the message schedule."""
    for step in range(16, 80):
        new, w3, w8, w14, w16 = words[step], words[step - 3], words[step - 8], words[step - 14], words[step - 16]
        for lane in range(_LANE_COUNT):
            new[lane] = _rotate_left(w3[lane] ^ w8[lane] ^ w14[lane] ^ w16[lane], 1)
    for index in range(5):
        for lane in range(_LANE_COUNT):
            state[index, lane] = _SHA1_INITIAL_STATE[index]
    for step in range(80):
        # Rotate the roles of the five working variables at each step, instead of copying their values.
        a, b, c = state[-step % 5], state[(1 - step) % 5], state[(2 - step) % 5]
        d, e, word = state[(3 - step) % 5], state[(4 - step) % 5], words[step]
        for lane in range(_LANE_COUNT):
            if step < 20:
                mixed = (b[lane] & c[lane] | ~b[lane] & d[lane]) + 0x5A827999
            elif 40 <= step < 60:
                mixed = (b[lane] & c[lane] | d[lane] & (b[lane] | c[lane])) + 0x8F1BBCDC
            else:
                mixed = (b[lane] ^ c[lane] ^ d[lane]) + (0x6ED9EBA1 if step < 40 else 0xCA62C1D6)
            e[lane] += _rotate_left(a[lane], 5) + mixed + word[lane]
            b[lane] = _rotate_left(b[lane], 30)
    for index in range(5):
        for lane in range(_LANE_COUNT):
            state[index, lane] += _SHA1_INITIAL_STATE[index]


@jit_kernel
def _write_community_ids(records: RecordArray, words: WordArray, state: WordArray, output: NDArray[np.uint8]) -> None:
    for start in range(0, len(records), _LANE_COUNT):
        active_lane_count = min(_LANE_COUNT, len(records) - start)
        for lane in range(active_lane_count):
            _write_message_block(records[start + lane], words, lane)
        _compute_sha1(words, state)
        for lane in range(active_lane_count):
            record_index = start + lane
            output[record_index, 0], output[record_index, 1], output[record_index, COMMUNITY_ID_LENGTH - 1] = (
                ord("1"),
                ord(":"),
                ord("="),
            )
            for digit in range(27):
                index, bit_offset = divmod(6 * digit, 32)
                word_pair = np.int64(state[index, lane]) << 32 | (np.int64(state[index + 1, lane]) if index < 4 else 0)
                output[record_index, 2 + digit] = _BASE64_ALPHABET[word_pair >> 58 - bit_offset & 63]


def compute_community_ids(records: RecordArray) -> NDArray[np.uint8]:
    """Return the ID of each `FLOW_RECORD`, as a row of `COMMUNITY_ID_LENGTH` ASCII bytes."""
    output = np.empty((len(records), COMMUNITY_ID_LENGTH), np.uint8)
    _write_community_ids(records, np.zeros((80, _LANE_COUNT), np.uint32), np.empty((5, _LANE_COUNT), np.uint32), output)
    return output


def compute_community_id(
    src: IpAddress,
    src_port: int,
    dst: IpAddress,
    dst_port: int,
    protocol: int,
    icmp_type: int = -1,
    icmp_code: int = -1,
) -> str:
    """Return the ID of one flow. `icmp_type` and `icmp_code` are -1 for other protocols."""
    record = np.zeros(1, FLOW_RECORD)
    fields = ["src_hi", "src_lo", "dst_hi", "dst_lo", "src_port", "dst_port", "protocol", "ip_version"]
    record[fields] = (*split_address(src), *split_address(dst), src_port, dst_port, protocol, src.version)
    record[["icmp_type", "icmp_code"]] = icmp_type, icmp_code
    return compute_community_ids(record).tobytes().decode()
