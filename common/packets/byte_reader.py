"""Unsigned integer reads from a byte buffer, for compiled code. The caller checks that `offset` is in bounds."""

import numpy as np

from common.jit.decorators import jit_inline
from common.jit.intrinsics import to_int64
from common.packets.records import ByteArray


@jit_inline
def read_u8(data: ByteArray, offset: int) -> int:
    return to_int64(data[offset])


@jit_inline
def read_be16(data: ByteArray, offset: int) -> int:
    return read_u8(data, offset) << 8 | read_u8(data, offset + 1)


@jit_inline
def read_be32(data: ByteArray, offset: int) -> int:
    return read_be16(data, offset) << 16 | read_be16(data, offset + 2)


@jit_inline
def read_be64(data: ByteArray, offset: int) -> np.uint64:
    return np.uint64(read_be32(data, offset) << 32 | read_be32(data, offset + 4))


@jit_inline
def read_le16(data: ByteArray, offset: int) -> int:
    return read_u8(data, offset) | read_u8(data, offset + 1) << 8


@jit_inline
def read_u16(data: ByteArray, offset: int, big_endian: bool) -> int:
    return read_be16(data, offset) if big_endian else read_le16(data, offset)


@jit_inline
def read_u32(data: ByteArray, offset: int, big_endian: bool) -> int:
    return read_be32(data, offset) if big_endian else read_le16(data, offset) | read_le16(data, offset + 2) << 16
