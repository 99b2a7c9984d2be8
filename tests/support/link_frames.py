"""Link-layer encapsulations. Each is a link type and a function that builds a frame from the bytes of an IP packet."""

import struct

MAC_ADDRESSES = bytes.fromhex("020000000002 020000000001")


def select_by_ip_version(packet, ipv4_value, ipv6_value):
    return ipv4_value if packet[0] >> 4 == 4 else ipv6_value


def prepend_ether_type(packet):
    return select_by_ip_version(packet, b"\x08\x00", b"\x86\xdd") + packet


def wrap_vlan(payload, ether_type=0x8100):
    return struct.pack("!HH", ether_type, 7) + payload


def wrap_mpls(payload, label_count=2):
    return b"\x88\x47" + b"\x00\x01\x00\x40" * (label_count - 1) + b"\x00\x01\x01\x40" + payload


def wrap_ppp(packet):
    return select_by_ip_version(packet, b"\x00\x21", b"\x00\x57") + packet


def wrap_pppoe(payload):
    return struct.pack("!HBBHH", 0x8864, 0x11, 0, 1, len(payload)) + payload


def wrap_snap(packet):
    return b"\xaa\xaa\x03\x00\x00\x00" + prepend_ether_type(packet)


def wrap_80211(packet, frame_control=0x08, flags=0x01, extra_header_bytes=0):
    return bytes([frame_control, flags]) + bytes(22 + extra_header_bytes) + wrap_snap(packet)


def wrap_nflog(packet, byte_order):
    prefix_attribute = struct.pack(f"{byte_order}HH", 7, 10) + b"in\0\0"
    return (
        bytes([select_by_ip_version(packet, 2, 10), 0, 0, 0])
        + prefix_attribute
        + struct.pack(f"{byte_order}HH", 4 + len(packet), 9)
        + packet
    )


def wrap_linux_sll2(packet):
    return prepend_ether_type(packet)[:2] + struct.pack("!2xIHBB8x", 2, 1, 0, 6) + packet


LINK_ENCAPSULATIONS = {
    "Ethernet": (1, lambda ip: MAC_ADDRESSES + prepend_ether_type(ip)),
    "802.3 with SNAP": (1, lambda ip: MAC_ADDRESSES + struct.pack("!H", 8 + len(ip)) + wrap_snap(ip)),
    "VLAN": (1, lambda ip: MAC_ADDRESSES + wrap_vlan(prepend_ether_type(ip))),
    "three VLAN tags": (
        1,
        lambda ip: MAC_ADDRESSES + wrap_vlan(wrap_vlan(wrap_vlan(prepend_ether_type(ip)), 0x9100), 0x88A8),
    ),
    "MPLS": (1, lambda ip: MAC_ADDRESSES + wrap_mpls(ip, 1)),
    "MPLS in VLAN": (1, lambda ip: MAC_ADDRESSES + wrap_vlan(wrap_mpls(ip))),
    "VLAN in a pseudowire": (
        1,
        lambda ip: MAC_ADDRESSES + wrap_mpls(bytes(4) + MAC_ADDRESSES + wrap_vlan(prepend_ether_type(ip))),
    ),
    "pseudowire without a control word": (
        1,
        lambda ip: MAC_ADDRESSES + wrap_mpls(MAC_ADDRESSES + prepend_ether_type(ip)),
    ),
    "PPPoE": (1, lambda ip: MAC_ADDRESSES + wrap_pppoe(wrap_ppp(ip))),
    "PPPoE in two VLAN tags": (1, lambda ip: MAC_ADDRESSES + wrap_vlan(wrap_vlan(wrap_pppoe(wrap_ppp(ip))))),
    "MPLS in PPPoE in VLAN": (1, lambda ip: MAC_ADDRESSES + wrap_vlan(wrap_pppoe(b"\x02\x81" + wrap_mpls(ip)[2:]))),
    "PPPoE in a pseudowire": (
        1,
        lambda ip: MAC_ADDRESSES + wrap_mpls(bytes(4) + MAC_ADDRESSES + wrap_pppoe(wrap_ppp(ip))),
    ),
    "Linux cooked": (113, lambda ip: struct.pack("!HHH8x", 0, 1, 6) + prepend_ether_type(ip)),
    "VLAN in Linux cooked": (113, lambda ip: struct.pack("!HHH8x", 0, 1, 6) + wrap_vlan(prepend_ether_type(ip))),
    "Linux cooked 2": (276, wrap_linux_sll2),
    "loopback, little-endian": (0, lambda ip: struct.pack("<I", select_by_ip_version(ip, 2, 30)) + ip),
    "loopback, big-endian": (0, lambda ip: struct.pack(">I", select_by_ip_version(ip, 2, 28)) + ip),
    "OpenBSD loopback": (108, lambda ip: struct.pack(">I", select_by_ip_version(ip, 2, 24)) + ip),
    **{f"raw IP {link_type}": (link_type, lambda ip: ip) for link_type in (12, 14, 101, 228, 229)},
    "PPP": (9, wrap_ppp),
    "PPP with address and control": (9, lambda ip: b"\xff\x03" + wrap_ppp(ip)),
    "PPP, compressed": (9, lambda ip: wrap_ppp(ip)[1:]),
    "PPP in HDLC": (50, lambda ip: b"\xff\x03" + wrap_ppp(ip)),
    "PPPoE without Ethernet": (51, lambda ip: wrap_pppoe(wrap_ppp(ip))[2:]),
    "Cisco HDLC": (104, lambda ip: b"\x0f\x00" + prepend_ether_type(ip)),
    "NFLOG, little-endian": (239, lambda ip: wrap_nflog(ip, "<")),
    "NFLOG, big-endian": (239, lambda ip: wrap_nflog(ip, ">")),
    "802.11": (105, wrap_80211),
    "802.11 with QoS": (105, lambda ip: wrap_80211(ip, 0x88, extra_header_bytes=2)),
    "802.11 with QoS, padded": (105, lambda ip: wrap_80211(ip, 0x88, extra_header_bytes=4)),
    "802.11 with four addresses and HT control": (105, lambda ip: wrap_80211(ip, 0x88, 0x83, extra_header_bytes=12)),
    "radiotap": (127, lambda ip: struct.pack("<2xHI4x", 12, 0) + wrap_80211(ip)),
    "Prism": (119, lambda ip: struct.pack("<II136x", 0x44, 144) + wrap_80211(ip)),
    "PPI": (192, lambda ip: struct.pack("<2xHI", 8, 105) + wrap_80211(ip)),
}
