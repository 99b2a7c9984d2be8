"""Link-layer decoders, which locate the IP header in a frame.

Each decoder takes the `offset` of its header in `data`, and `end`, the offset after the last captured byte. It returns
a `DecodeResult`: the EtherType and the offset of its payload. A negative error code replaces the EtherType on failure.
"""

from common.jit.decorators import jit_function, jit_inline
from common.packets.byte_reader import read_be16, read_le16, read_u8, read_u16
from common.packets.records import ByteArray

DecodeResult = tuple[int, int]

# Error codes. Negated, they are indices into `decoder.DECODE_OUTCOMES`.
NON_IP, TRUNCATED, UNDECODABLE_80211, UNSUPPORTED_LINK_TYPE = -1, -2, -3, -4

# Link types, from https://www.tcpdump.org/linktypes.html.
LINKTYPE_NULL = 0
LINKTYPE_ETHERNET = 1
LINKTYPE_PPP = 9
LINKTYPE_PPP_HDLC = 50
LINKTYPE_PPP_ETHER = 51
LINKTYPE_RAW = 101
LINKTYPE_C_HDLC = 104
LINKTYPE_IEEE802_11 = 105
LINKTYPE_LOOP = 108
LINKTYPE_LINUX_SLL = 113
LINKTYPE_PRISM = 119
LINKTYPE_RADIOTAP = 127
LINKTYPE_PPI = 192
LINKTYPE_IPV4 = 228
LINKTYPE_IPV6 = 229
LINKTYPE_NFLOG = 239
LINKTYPE_LINUX_SLL2 = 276

_RAW_IP_LINK_TYPES = (12, 14, LINKTYPE_RAW, LINKTYPE_IPV4, LINKTYPE_IPV6)  # 12 and 14 are platform values of DLT_RAW
_LOOPBACK_LINK_TYPES = (LINKTYPE_NULL, LINKTYPE_LOOP)
_RADIO_LINK_TYPES = (LINKTYPE_RADIOTAP, LINKTYPE_PRISM, LINKTYPE_PPI)
_POINT_TO_POINT_LINK_TYPES = (LINKTYPE_PPP, LINKTYPE_PPP_HDLC, LINKTYPE_PPP_ETHER, LINKTYPE_C_HDLC)
SUPPORTED_LINK_TYPES = frozenset(
    (LINKTYPE_ETHERNET, LINKTYPE_IEEE802_11, LINKTYPE_LINUX_SLL, LINKTYPE_LINUX_SLL2, LINKTYPE_NFLOG)
).union(_RAW_IP_LINK_TYPES, _LOOPBACK_LINK_TYPES, _RADIO_LINK_TYPES, _POINT_TO_POINT_LINK_TYPES)

ETHERTYPE_IPV4, ETHERTYPE_IPV6 = 0x0800, 0x86DD
_ETHERTYPE_MPLS, _ETHERTYPE_MPLS_MULTICAST, _ETHERTYPE_PPPOE_SESSION = 0x8847, 0x8848, 0x8864
_VLAN_ETHERTYPES = (0x8100, 0x88A8, 0x9100, 0x9200)
_MAX_8023_LENGTH = 1500  # an EtherType field up to this value is an 802.3 length, and an LLC header follows

_PPP_IPV4, _PPP_IPV6, _PPP_MPLS = 0x21, 0x57, 0x281
_PPPOE_HEADER_BYTES = 6
_AF_INET = 2
_AF_INET6_VALUES = (10, 24, 28, 30)  # Linux, NetBSD, FreeBSD, macOS
_NFULA_PAYLOAD = 9


@jit_inline
def _read_ether_type(data: ByteArray, type_offset: int, payload_offset: int, end: int) -> DecodeResult:
    """Decode a fixed-size header that has an EtherType at `type_offset` and ends at `payload_offset`."""
    return (read_be16(data, type_offset), payload_offset) if payload_offset <= end else (TRUNCATED, end)


@jit_inline
def _decode_ethernet(data: ByteArray, offset: int, end: int) -> DecodeResult:
    return _read_ether_type(data, offset + 12, offset + 14, end)


@jit_inline
def _decode_raw_ip(data: ByteArray, offset: int, end: int) -> DecodeResult:
    if offset >= end:
        return TRUNCATED, end
    version = read_u8(data, offset) >> 4
    return (ETHERTYPE_IPV4 if version == 4 else ETHERTYPE_IPV6 if version == 6 else NON_IP), offset


@jit_inline
def _decode_loopback(data: ByteArray, offset: int, end: int) -> DecodeResult:
    if offset + 4 > end:
        return TRUNCATED, end
    family = read_u8(data, offset) | read_u8(data, offset + 3)  # 32 bits in the capturing host's byte order
    ether_type = ETHERTYPE_IPV4 if family == _AF_INET else ETHERTYPE_IPV6 if family in _AF_INET6_VALUES else NON_IP
    return ether_type, offset + 4


@jit_function
def _decode_ppp(data: ByteArray, offset: int, end: int) -> DecodeResult:
    if offset + 2 <= end and read_be16(data, offset) == 0xFF03:  # HDLC address and control fields
        offset += 2
    if offset + 2 > end:
        return TRUNCATED, end
    is_compressed = read_u8(data, offset) & 1  # RFC 1661, 6.5: an odd first byte is a one-byte protocol field
    protocol = read_u8(data, offset) if is_compressed else read_be16(data, offset)
    offset += 1 if is_compressed else 2
    if protocol == _PPP_IPV4:
        return ETHERTYPE_IPV4, offset
    if protocol == _PPP_IPV6:
        return ETHERTYPE_IPV6, offset
    return (_ETHERTYPE_MPLS if protocol == _PPP_MPLS else NON_IP), offset


@jit_inline
def _decode_llc_snap(data: ByteArray, offset: int, end: int) -> DecodeResult:
    if offset + 8 > end or read_be16(data, offset) != 0xAAAA:  # DSAP and SSAP
        return NON_IP, offset
    if read_be16(data, offset + 2) != 0x0300 or read_u8(data, offset + 4):  # control, and an OUI of 00:00:xx
        return NON_IP, offset
    return read_be16(data, offset + 6), offset + 8


@jit_inline
def _decode_mpls(data: ByteArray, offset: int, end: int) -> DecodeResult:
    while offset + 6 <= end:
        offset += 4
        if read_u8(data, offset - 2) & 1:  # bottom-of-stack bit
            if read_u8(data, offset) >> 4 in (4, 6):
                return _decode_raw_ip(data, offset, end)
            offset += 0 if read_be16(data, offset) else 4  # RFC 4448: Ethernet, after an optional control word
            return _decode_ethernet(data, offset, end)
    return TRUNCATED, end


@jit_inline
def _decode_nflog(data: ByteArray, offset: int, end: int) -> DecodeResult:
    offset += 4
    while offset + 4 <= end:
        big_endian = read_u8(data, offset + 2) & 0x3F == 0  # attribute types are small, and in host byte order
        attribute_length = read_u16(data, offset, big_endian)
        if read_u16(data, offset + 2, big_endian) & 0x3FFF == _NFULA_PAYLOAD:
            return _decode_raw_ip(data, offset + 4, end)
        offset += max(4, (attribute_length + 3) & ~3)
    return NON_IP, end


@jit_function
def _decode_80211(data: ByteArray, offset: int, end: int) -> DecodeResult:
    if offset + 2 > end:
        return TRUNCATED, end
    frame_control, flags = read_u8(data, offset), read_u8(data, offset + 1)
    if frame_control & 0x4F != 0x08:  # not a data frame with a body
        return NON_IP, offset
    if flags & 0x40:  # Protected Frame
        return UNDECODABLE_80211, offset
    header_length = 30 if flags & 3 == 3 else 24  # To DS and From DS together add a fourth address
    if frame_control & 0x80:  # a QoS Control field follows
        if offset + header_length < end and read_u8(data, offset + header_length) & 0x80:  # A-MSDU Present
            return UNDECODABLE_80211, offset
        header_length += 6 if flags & 0x80 else 2  # +HTC adds an HT Control field
    if offset + header_length + 8 > end:
        return TRUNCATED, end
    result = _decode_llc_snap(data, offset + header_length, end)
    # Some drivers pad the header to a multiple of four bytes.
    return result if result[0] != NON_IP else _decode_llc_snap(data, offset + ((header_length + 3) & ~3), end)


@jit_inline
def _decode_radio_header(data: ByteArray, offset: int, end: int, link_type: int) -> DecodeResult:
    """Skip a radiotap, Prism or PPI header, and decode the frame that it encapsulates."""
    if offset + 8 > end:
        return TRUNCATED, end
    if link_type == LINKTYPE_PRISM:
        header_length = max(read_u8(data, offset + 4), read_u8(data, offset + 7))  # 32 bits in either byte order
    else:
        header_length = read_le16(data, offset + 2)
    inner_link_type = read_le16(data, offset + 4) if link_type == LINKTYPE_PPI else LINKTYPE_IEEE802_11
    if inner_link_type == LINKTYPE_ETHERNET:
        return _decode_ethernet(data, offset + header_length, end)
    if inner_link_type == LINKTYPE_IEEE802_11:
        return _decode_80211(data, offset + header_length, end)
    return UNSUPPORTED_LINK_TYPE, offset


@jit_function
def _decode_non_ethernet(data: ByteArray, offset: int, end: int, link_type: int) -> DecodeResult:
    if link_type == LINKTYPE_LINUX_SLL:
        return _read_ether_type(data, offset + 14, offset + 16, end)
    if link_type == LINKTYPE_LINUX_SLL2:
        return _read_ether_type(data, offset, offset + 20, end)
    if link_type in _RAW_IP_LINK_TYPES:
        return _decode_raw_ip(data, offset, end)
    if link_type in _LOOPBACK_LINK_TYPES:
        return _decode_loopback(data, offset, end)
    # LINKTYPE_PPP_HDLC also carries Cisco HDLC, whose address field is 0x0F or 0x8F.
    has_cisco_address = link_type == LINKTYPE_PPP_HDLC and offset < end and read_u8(data, offset) & 0x7F == 0x0F
    if link_type == LINKTYPE_C_HDLC or has_cisco_address:
        return _read_ether_type(data, offset + 2, offset + 4, end)
    if link_type in (LINKTYPE_PPP, LINKTYPE_PPP_HDLC):
        return _decode_ppp(data, offset, end)
    if link_type == LINKTYPE_PPP_ETHER:
        return _ETHERTYPE_PPPOE_SESSION, offset
    if link_type == LINKTYPE_NFLOG:
        return _decode_nflog(data, offset, end)
    if link_type == LINKTYPE_IEEE802_11:
        return _decode_80211(data, offset, end)
    if link_type in _RADIO_LINK_TYPES:
        return _decode_radio_header(data, offset, end, link_type)
    return UNSUPPORTED_LINK_TYPE, offset


@jit_inline
def find_ip_header(data: ByteArray, offset: int, end: int, link_type: int) -> DecodeResult:
    """Return `ETHERTYPE_IPV4` or `ETHERTYPE_IPV6` and the offset of the IP header, or a negative error code."""
    if link_type == LINKTYPE_ETHERNET:
        ether_type, offset = _decode_ethernet(data, offset, end)
    else:
        ether_type, offset = _decode_non_ethernet(data, offset, end, link_type)
    # The loop terminates because each iteration either fails or advances `offset` by at least four bytes.
    while ether_type >= 0 and ether_type != ETHERTYPE_IPV4 and ether_type != ETHERTYPE_IPV6:
        if ether_type in _VLAN_ETHERTYPES:
            ether_type, offset = _read_ether_type(data, offset + 2, offset + 4, end)
        elif ether_type in (_ETHERTYPE_MPLS, _ETHERTYPE_MPLS_MULTICAST):
            ether_type, offset = _decode_mpls(data, offset, end)
        elif ether_type == _ETHERTYPE_PPPOE_SESSION:
            ether_type, offset = _decode_ppp(data, offset + _PPPOE_HEADER_BYTES, end)
        elif ether_type <= _MAX_8023_LENGTH:
            ether_type, offset = _decode_llc_snap(data, offset, end)
        else:
            ether_type = NON_IP
    return ether_type, offset
