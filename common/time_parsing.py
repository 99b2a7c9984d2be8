"""Parsing of the times in `--since`, `--until` and label files. Timestamps are microseconds since the Unix epoch.

A date that is ambiguous, such as 02/03/2025, is rejected. dateparser and python-dateutil resolve it silently, and
read neither the zone `local` nor nanoseconds since the epoch.
"""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache

from common.errors import ConfigError

_EPOCH = datetime.fromtimestamp(0, UTC)
_SECONDS_BY_UNIT_PATTERN = {
    "s|secs?|seconds?": 1,
    "m|mins?|minutes?": 60,
    "h|hrs?|hours?": 3600,
    "d|days?": 86_400,
    "w|weeks?": 604_800,
}
_DURATION_PATTERN = rf"(\d{{1,6}}(?:\.\d+)?) ?({'|'.join(_SECONDS_BY_UNIT_PATTERN)})(?![a-z])"
_TIME_OF_DAY_PATTERN = re.compile(
    r"(?<![\d:+])(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?|(?= ?[ap]m\b))"
    r" ?(?P<meridiem>[ap]m\b)? ?(?P<zone>(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?|z\b|utc|gmt|local)?"
)
_WEEKDAY_PATTERN = r"\b(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?\b"
_DATE_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d"),
    *("%y %m %d", "%d %m %y", "%m %d %y", "%d %b %y"),
)
_USAGE_HINT = "write it like 14:05, yesterday 14:05, 2025-01-31 14:05 or 2h"


def to_microseconds(instant: datetime) -> int:
    return (instant - _EPOCH) // timedelta(microseconds=1)


def format_utc(timestamp_us: int) -> str:
    return f"{_EPOCH + timedelta(microseconds=timestamp_us):%Y-%m-%d %H:%M:%S}"


def parse_time_range(since: str | None, until: str | None, now: datetime) -> tuple[int | None, int | None]:
    """Return inclusive bounds in µs. `now` must be in the machine's time zone.

    A date without a time of day covers the entire day, and a time of day covers the entire second.
    """
    start = _parse_option("--since", since, now)[0] if since is not None else None
    end = _parse_option("--until", until, now, start)[1] if until is not None else None
    if start and start > now:
        raise ConfigError(f"--since {since}: that is in the future; it is now {format_utc(to_microseconds(now))} UTC")
    if start and end and end < start:
        raise ConfigError(f"--until {until} is before --since {since}")
    return to_microseconds(start) if start else None, to_microseconds(end) if end else None


def parse_timestamp(raw_value: str) -> int:
    """Parse a Unix time, or a full date with a time of day, which is UTC unless it has an offset. Return µs.

    Raises `ValueError`, to which the caller adds the file and line.
    """
    text = _normalize_text(raw_value)
    if re.fullmatch(r"\d{9,10}([.,]\d*)?", text):  # a shorter number may be a spreadsheet's serial date
        return round(float(text.replace(",", ".")) * 1e6)
    if re.fullmatch(r"\d{13}|\d{16}|\d{19}", text):  # milliseconds, microseconds or nanoseconds
        return int(text.ljust(16, "0")[:16])
    time_match, date_text, zone_name = _split_datetime(text)
    candidates = _parse_date_candidates(date_text)
    if not time_match or len(candidates) != 1 or zone_name == "local":
        reason = "could have its day or its month first" if len(candidates) > 1 else "is not a date and a time"
        raise ValueError(f"{raw_value!r} {reason}; write 2025-01-31 14:05:00 (UTC), or seconds since 1970")
    return to_microseconds(datetime.combine(min(candidates), _parse_time_of_day(time_match), _parse_zone(zone_name)))


def _normalize_text(raw_value: str) -> str:
    return " ".join(raw_value.lower().split())


def _parse_option(
    option: str, raw_value: str, now: datetime, range_start: datetime | None = None
) -> tuple[datetime, datetime]:
    """Return the first and the last microsecond that `raw_value` covers."""
    text = _normalize_text(raw_value)
    try:
        if instant := _parse_instant(text, now):
            return instant, instant
        start, duration = _parse_calendar_interval(text, now, range_start)
        return start.astimezone(UTC), (start + duration - timedelta(microseconds=1)).astimezone(UTC)
    except (ValueError, OverflowError) as error:
        raise ConfigError(f"{option} {raw_value!r}: {error}") from None


def _parse_instant(text: str, now: datetime) -> datetime | None:
    """Parse the forms that need no time zone: "now", a Unix time, or an age such as "2h"."""
    if text == "now":
        return now
    if re.fullmatch(r"@?\d{10}(\.\d*)?", text):
        return datetime.fromtimestamp(float(text.lstrip("@")), UTC)
    if re.fullmatch(rf"-?({_DURATION_PATTERN} ?)+(ago)?", text):
        age_seconds = sum(
            float(count) * unit_seconds
            for count, unit in re.findall(_DURATION_PATTERN, text)
            for unit_pattern, unit_seconds in _SECONDS_BY_UNIT_PATTERN.items()
            if re.fullmatch(unit_pattern, unit)
        )
        return now - timedelta(seconds=age_seconds)
    return None


def _parse_calendar_interval(text: str, now: datetime, range_start: datetime | None) -> tuple[datetime, timedelta]:
    """Return the start and the duration of the day or the second that `text` names.

    A time of day without a date is its first occurrence from `range_start` on, or else its latest up to `now`.
    """
    time_match, date_text, zone_name = _split_datetime(text)
    zone = _parse_zone(zone_name)
    today = now.astimezone(zone).date()
    has_date = date_text or not time_match or re.search(_WEEKDAY_PATTERN, text)
    day = _parse_date(date_text, today) if has_date else None
    if not zone_name and now.utcoffset():
        raise ValueError(f"fedids shows UTC and this machine is on {now.tzname()}; add UTC or local to select the zone")
    time_of_day = _parse_time_of_day(time_match) if time_match else time()

    def combine_with_time(day: date) -> datetime:
        return datetime.combine(day, time_of_day, zone).astimezone(zone)

    if day is None and range_start:
        day = range_start.astimezone(zone).date()
        if combine_with_time(day) < range_start.replace(microsecond=0):
            day += timedelta(days=1)
    elif day is None:
        day = today if combine_with_time(today) <= now else today - timedelta(days=1)
    return combine_with_time(day), timedelta(seconds=1) if time_match else timedelta(days=1)


def _split_datetime(text: str) -> tuple[re.Match[str] | None, str, str | None]:
    """Return the match of the time of day, the date with single spaces between its parts, and the zone name."""
    if time_match := _TIME_OF_DAY_PATTERN.search(text):
        date_text = text[: time_match.start()].removesuffix("t") + " " + text[time_match.end() :]
        zone_name = time_match["zone"]
    else:
        date_text = re.sub(r" (utc|local)$", "", text)
        zone_name = text[len(date_text) + 1 :] or None
    date_text = re.sub(r"\b(\d\d?)\.(\d\d?)\.(\d{4})\b", r"\3 \2 \1", date_text)  # dotted dates are always day-first
    date_text = re.sub(rf"{_WEEKDAY_PATTERN}|\bat\b|(?<=\d)(st|nd|rd|th)\b", "", date_text)
    return time_match, " ".join(re.findall(r"[^\s,./-]+", date_text)), zone_name


def _parse_zone(zone_name: str | None) -> tzinfo | None:
    """Return None for "local", which `datetime` takes as the machine's zone. The default is UTC."""
    if offset := re.search(r"([+-])(\d\d?):?(\d\d)?$", zone_name or ""):
        return datetime.strptime(f"{offset[1]}{offset[2]:0>2}{offset[3] or '00'}", "%z").tzinfo
    return None if zone_name == "local" else UTC


def _parse_time_of_day(time_match: re.Match[str]) -> time:
    hour = int(time_match["hour"])
    if time_match["meridiem"] and 1 <= hour <= 12:
        hour = hour % 12 + 12 * (time_match["meridiem"] == "pm")
    microsecond = int(f"{time_match['fraction'] or '':0<6.6}")
    return time(hour, int(time_match["minute"] or 0), int(time_match["second"] or 0), microsecond)


def _parse_date(date_text: str, today: date) -> date:
    """A date without a year is its latest occurrence up to `today`."""
    if date_text in ("today", "yesterday"):
        return today - timedelta(days=date_text == "yesterday")
    candidates = _parse_date_candidates(date_text) or {
        day if day <= today else day.replace(year=today.year - 1)
        for day in _parse_date_candidates(f"{date_text} {today.year}")
    }
    if not candidates:
        raise ValueError(f"not a date or a time; {_USAGE_HINT}")
    if len(candidates) > 1:
        raise ValueError(f"it could be {' or '.join(map(str, sorted(candidates)))}; write one of those")
    return min(candidates)


@lru_cache
def _parse_date_candidates(date_text: str) -> frozenset[date]:
    """Return every date that `date_text` denotes in any of `_DATE_FORMATS`."""
    candidates = set()
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            candidates.add(datetime.strptime(date_text, date_format).date())
    return frozenset(candidates)
