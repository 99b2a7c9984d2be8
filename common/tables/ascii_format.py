"""Compiled ASCII formatting of numbers, addresses and timestamps.

A function that takes `buffer` and `offset` writes at that offset, and returns the offset after its last byte.
"""

import numpy as np
from numpy.typing import NDArray

from common.jit.decorators import jit_function, jit_inline, jit_kernel
from common.packets.records import SECOND_US, ByteArray, RecordArray

AsciiArray = NDArray[np.bytes_]

SIGNIFICANT_DIGITS = 15  # the maximum that is still correct after scaling a float64 by a power of ten
MAX_NUMBER_WIDTH = 36  # bytes that `write_number` writes at most

_ZERO, _POINT, _MINUS, _COLON = b"0.-:"
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_HUNDRED = np.uint64(100)
_DIGIT_PAIRS = np.array([list(b"%02d" % pair) for pair in range(100)], np.uint8)
_POWERS_OF_TEN = 10 ** np.arange(20, dtype=np.uint64)
_FLOAT_POWERS_OF_TEN = np.array([float(10**power) for power in range(2 * SIGNIFICANT_DIGITS + 1)])
_MAX_VALUE = 1e19  # fits in a uint64
_DAY_US = 86_400 * SECOND_US
_MAX_TIMESTAMP_US = 253_402_300_800 * SECOND_US - 1  # the end of the year 9999
_TIMESTAMP_TEMPLATE = np.frombuffer(b"0000-00-00T00:00:00.000000Z", np.uint8)


@jit_inline
def _write_digits(buffer: ByteArray, offset: int, value: np.uint64, width: int) -> int:
    """Write `value` zero-padded to `width` digits, two digits per division."""
    remainder = np.uint64(value)
    for index in range(offset + width - 1, offset, -2):
        pair = remainder % _HUNDRED
        buffer[index - 1], buffer[index] = _DIGIT_PAIRS[pair, 0], _DIGIT_PAIRS[pair, 1]
        remainder //= _HUNDRED
    if width & 1:
        buffer[offset] = _ZERO + np.uint8(remainder)
    return offset + width


@jit_inline
def _write_unsigned(buffer: ByteArray, offset: int, value: np.uint64) -> int:
    width = 1
    while width < len(_POWERS_OF_TEN) and value >= _POWERS_OF_TEN[width]:
        width += 1
    return _write_digits(buffer, offset, value, width)


@jit_function
def _write_decimal(buffer: ByteArray, offset: int, value: float) -> int:
    """Write a positive non-integer `value`, without an exponent or trailing zeros."""
    decimal_places = SIGNIFICANT_DIGITS
    while (
        decimal_places > 1 and value * _FLOAT_POWERS_OF_TEN[decimal_places] >= _FLOAT_POWERS_OF_TEN[SIGNIFICANT_DIGITS]
    ):
        decimal_places -= 1
    while (
        decimal_places < 2 * SIGNIFICANT_DIGITS
        and value * _FLOAT_POWERS_OF_TEN[decimal_places] < _FLOAT_POWERS_OF_TEN[SIGNIFICANT_DIGITS - 1]
    ):
        decimal_places += 1
    scaled = np.uint64(value * _FLOAT_POWERS_OF_TEN[decimal_places] + 0.5)
    unit = _POWERS_OF_TEN[min(decimal_places, len(_POWERS_OF_TEN) - 1)]
    integer_part, fractional_part = scaled // unit, scaled % unit
    offset = _write_unsigned(buffer, offset, integer_part)
    buffer[offset] = _POINT
    offset = _write_digits(buffer, offset + 1, fractional_part, decimal_places)
    while buffer[offset - 1] == _ZERO and buffer[offset - 2] != _POINT:
        offset -= 1
    return offset


@jit_inline
def write_number(buffer: ByteArray, offset: int, value: float, is_integer: bool) -> int:
    """Unless `is_integer`, write 3 as "3.0", so that a reader that infers types from the first rows infers float."""
    if not value:  # fast path: most cells are zero
        buffer[offset], buffer[offset + 1], buffer[offset + 2] = _ZERO, _POINT, _ZERO
        return offset + (1 if is_integer else 3)
    if value < 0:
        buffer[offset] = _MINUS
        offset, value = offset + 1, -value
    integer = np.uint64(min(value, _MAX_VALUE))
    if integer != value and value < _MAX_VALUE:
        return _write_decimal(buffer, offset, value)
    offset = _write_unsigned(buffer, offset, integer)
    if not is_integer:
        buffer[offset], buffer[offset + 1] = _POINT, _ZERO
        offset += 2
    return offset


@jit_inline
def _write_ipv4(buffer: ByteArray, offset: int, address: np.int64) -> int:
    for shift in (24, 16, 8, 0):
        offset = _write_unsigned(buffer, offset, np.uint64(address >> shift & 0xFF))
        if shift:
            buffer[offset] = _POINT
            offset += 1
    return offset


@jit_inline
def _get_ipv6_group(high_bits: np.int64, low_bits: np.int64, index: int) -> np.int64:
    return (high_bits if index < 4 else low_bits) >> 48 - 16 * (index & 3) & 0xFFFF


@jit_inline
def _write_ipv6(buffer: ByteArray, offset: int, high_bits: np.int64, low_bits: np.int64) -> int:
    """Write the RFC 5952 form, in which "::" replaces the first longest run of two or more zero groups."""
    gap_start, gap_end, zero_run_length = -1, -1, 0
    for index in range(8):
        zero_run_length = 0 if _get_ipv6_group(high_bits, low_bits, index) else zero_run_length + 1
        if zero_run_length > max(1, gap_end - gap_start):
            gap_start, gap_end = index + 1 - zero_run_length, index + 1
    for index in range(8):
        if index == gap_start:
            buffer[offset], buffer[offset + 1] = _COLON, _COLON
            offset += 2
        if gap_start <= index < gap_end:
            continue
        if index not in (0, gap_end):
            buffer[offset] = _COLON
            offset += 1
        group = _get_ipv6_group(high_bits, low_bits, index)
        for shift in (12, 8, 4, 0):
            if group >> shift or not shift:
                buffer[offset] = _HEX_DIGITS[group >> shift & 15]
                offset += 1
    return offset


@jit_kernel
def _write_addresses(rows: RecordArray, is_source: bool, buffer: ByteArray, width: int) -> None:
    for index in range(len(rows)):
        row = rows[index]
        high_bits, low_bits = (row.src_hi, row.src_lo) if is_source else (row.dst_hi, row.dst_lo)
        if row.ip_version == 4:
            _write_ipv4(buffer, index * width, np.int64(low_bits))
        else:
            _write_ipv6(buffer, index * width, np.int64(high_bits), np.int64(low_bits))


def format_address_column(rows: RecordArray, endpoint: str) -> AsciiArray:
    """Format the address of `endpoint`, which is "src" or "dst", of each flow record."""
    texts = np.zeros(len(rows), "S39")
    _write_addresses(rows, endpoint == "src", texts.view(np.uint8), texts.itemsize)
    return texts


@jit_inline
def _compute_civil_date(days: int) -> tuple[int, int, int]:
    """Convert `days` since 1970 to (year, month, day), by Howard Hinnant's `civil_from_days`.

    Years start on March 1, which puts the leap day last, and an era is 400 years.
    """
    era, day_of_era = divmod(days + 719_468, 146_097)
    year = (day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // 146_096) // 365
    day_of_year = day_of_era - (365 * year + year // 4 - year // 100)
    month = (5 * day_of_year + 2) // 153
    return 400 * era + year + (month >= 10), (month + 2) % 12 + 1, day_of_year - (153 * month + 2) // 5 + 1


@jit_kernel
def _write_timestamps(rows: RecordArray, buffer: ByteArray) -> None:
    for index in range(len(rows)):
        days, time_of_day_us = divmod(min(max(rows[index].timestamp, 0), _MAX_TIMESTAMP_US), _DAY_US)
        (year, month, day), (seconds, microseconds) = _compute_civil_date(days), divmod(time_of_day_us, SECOND_US)
        offset = index * len(_TIMESTAMP_TEMPLATE)
        for value, width in (
            (year, 4),
            (month, 2),
            (day, 2),
            (seconds // 3600, 2),
            (seconds // 60 % 60, 2),
            (seconds % 60, 2),
            (microseconds, 6),
        ):
            offset = _write_digits(buffer, offset, np.uint64(value), width) + 1


def format_timestamp_column(
    rows: RecordArray, separator: bytes = b"T", width: int = len(_TIMESTAMP_TEMPLATE)
) -> AsciiArray:
    """Format each flow record's timestamp like "2017-04-07T22:24:37.251547Z", truncated to `width` bytes."""
    text = np.tile(_TIMESTAMP_TEMPLATE, (len(rows), 1))
    text[:, 10] = ord(separator)
    _write_timestamps(rows, text.reshape(-1))
    return np.ascontiguousarray(text[:, :width]).view(f"S{width}").reshape(-1)
