import time
from datetime import UTC, datetime

import pytest

from common.errors import ConfigError
from common.time_parsing import format_utc, parse_time_range

NOW = datetime(2025, 3, 20, 10, 30, tzinfo=UTC)


def format_time_range(since, until=None, now=NOW):
    return tuple(timestamp_us and format_utc(timestamp_us) for timestamp_us in parse_time_range(since, until, now))


@pytest.mark.parametrize(
    "raw_value",
    [
        "14:05",
        " 2:05 PM ",
        "yesterday 14:05",
        "14:05 Yesterday",
        "yesterday at 2:05pm",
        "2025-03-19 14:05",
        "2025-03-19T14:05:00Z",
        "2025-03-19T14:05:00.000000+0000",
        "2025-03-19 16:05 +02:00",
        "2025-03-19 09:05 UTC-5",
        "2025/3/19 14:05:00 utc",
        "19/03/2025 14:05",
        "3/19/2025 2:05 pm",
        "19.03.2025, 14:05",
        "19-Mar-2025 14:05",
        "Wednesday, March 19th, 2025 14:05",
        "Wed Mar 19 14:05:00 UTC 2025",
        "Mar 19 14:05",
        "1742393100",
        "20h25m",
        "20 hours 25 minutes ago",
        "1225 min",
    ],
)
def test_time_range_accepts_documented_forms(raw_value):
    assert format_time_range(raw_value) == ("2025-03-19 14:05:00", None)


def test_time_range_covers_entire_day_and_infers_end_date():
    assert format_time_range("yesterday", "yesterday") == ("2025-03-19 00:00:00", "2025-03-19 23:59:59")
    assert format_time_range("2025-03-01 23:50", "0:10") == ("2025-03-01 23:50:00", "2025-03-02 00:10:00")
    assert format_time_range("24 Dec 9am", "5pm") == ("2024-12-24 09:00:00", "2024-12-24 17:00:00")


@pytest.mark.parametrize(
    ("since", "until", "message"),
    [
        ("02/03/2025 14:05", None, "could be 2025-02-03 or 2025-03-02"),
        ("4/1", None, "could be"),
        ("14:05 CET", None, "not a date or a time"),
        ("14", None, "not a date or a time"),
        ("", None, "not a date or a time"),
        ("2025-02-30", None, "not a date or a time"),
        ("25:00", None, "hour must be"),
        ("999999 weeks", None, "999999 weeks"),
        ("2025-03-21", None, "in the future"),
        ("1h", "2h", "is before --since"),
    ],
)
def test_time_range_rejects_ambiguous_or_invalid_value(since, until, message):
    with pytest.raises(ConfigError, match=message):
        format_time_range(since, until)


def test_time_range_requires_zone_on_non_utc_machine(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        now = NOW.astimezone()
        start_times = [
            format_time_range(raw_value, now=now)[0]
            for raw_value in ("9:00 local", "9:00 UTC", "2024-07-01 local", "1h")
        ]
        with pytest.raises(ConfigError, match="on CET; add UTC or local"):
            format_time_range("9:00", now=now)
    time.tzset()
    assert start_times == ["2025-03-20 08:00:00", "2025-03-20 09:00:00", "2024-06-30 22:00:00", "2025-03-20 09:30:00"]
