"""Chart geometry, in percent of the plot area from its top left. templates/charts.html renders it as SVG."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from common.events.attack_classes import ATTACK_CLASSES

SECONDS_PER_MINUTE, SECONDS_PER_HOUR, SECONDS_PER_DAY = 60, 3600, 86_400
MAX_BAR_COUNT = 96
OTHER_CLASSES_LABEL = "other kinds"
_BUCKET_NAMES = {
    SECONDS_PER_MINUTE: "minute",
    5 * SECONDS_PER_MINUTE: "5 minutes",
    20 * SECONDS_PER_MINUTE: "20 minutes",
    SECONDS_PER_HOUR: "hour",
    2 * SECONDS_PER_HOUR: "2 hours",
    6 * SECONDS_PER_HOUR: "6 hours",
    SECONDS_PER_DAY: "day",
    7 * SECONDS_PER_DAY: "week",
    30 * SECONDS_PER_DAY: "30 days",
    365 * SECONDS_PER_DAY: "year",
}
_TICK_INTERVALS_SECONDS = (
    *(minutes * SECONDS_PER_MINUTE for minutes in (5, 10, 20)),
    *(hours * SECONDS_PER_HOUR for hours in (1, 3, 6)),
    *(days * SECONDS_PER_DAY for days in (1, 2, 7, 14)),
)
_MAX_TIME_TICK_COUNT = 9
_OTHER_COLOR_INDEX = 5  # console.css has the classes c1 to c5
_COLOR_INDICES = dict(zip(ATTACK_CLASSES, range(1, _OTHER_COLOR_INDEX), strict=False))


class Tick(NamedTuple):
    position: float
    label: str


class BarSegment(NamedTuple):
    color_index: int
    top: float
    height: float


class Bar(NamedTuple):
    start: int  # Unix seconds
    end: int
    left: float
    total: int
    segments: list[BarSegment]


class Timeline(NamedTuple):
    bucket_name: str
    bar_width: float
    bars: list[Bar]
    legend: list[tuple[str, int]]  # (label, incident count)
    x_ticks: list[Tick]
    y_ticks: list[Tick]


class LineChart(NamedTuple):
    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def get_color_index(attack_class: str) -> int:
    """A built-in class has the same color on every page. All other classes share one color."""
    return _COLOR_INDICES.get(attack_class, _OTHER_COLOR_INDEX)


def select_bucket_seconds(span_seconds: float) -> int:
    """Return the shortest bucket that divides `span_seconds` into fewer than `MAX_BAR_COUNT` bars."""
    return next((seconds for seconds in _BUCKET_NAMES if span_seconds / seconds < MAX_BAR_COUNT), max(_BUCKET_NAMES))


def round_up_axis_limit(value: float) -> float:
    """Round `value` up to a round number whose half, the middle tick, is round too."""
    power = 10 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 4, 6, 8, 10) if factor * power >= value)


def build_timeline(counts: Sequence[tuple[int, str, int]], since: float, until: float, bucket_seconds: int) -> Timeline:
    """Build a stacked bar chart. Each row of `counts` is a bucket's start, an attack class and an incident count."""
    first_start = int(since // bucket_seconds * bucket_seconds)
    bucket_starts = range(first_start, math.ceil(until), bucket_seconds)[-2 * MAX_BAR_COUNT :]
    stacks: dict[int, Counter[int]] = {start: Counter() for start in bucket_starts}
    class_counts: Counter[str] = Counter()
    for start, attack_class, count in counts:
        if start in stacks:
            stacks[start][get_color_index(attack_class)] += count
            class_counts[attack_class] += count
    y_max = round_up_axis_limit(max([2, *(stack.total() for stack in stacks.values())]))
    bar_width = 100 / max(1, len(bucket_starts))
    bars = [
        Bar(start, start + bucket_seconds, index * bar_width, stack.total(), _build_segments(stack, y_max))
        for index, (start, stack) in enumerate(stacks.items())
        if stack
    ]
    x_ticks, y_ticks = _build_time_ticks(bucket_starts, bar_width), _build_y_ticks(0, y_max, "{:,.0f}".format)
    return Timeline(_BUCKET_NAMES[bucket_seconds], bar_width, bars, _build_legend(class_counts), x_ticks, y_ticks)


def build_line_chart(
    series: Mapping[str, Sequence[float | None]],
    round_count: int,
    y_min: float,
    y_max: float,
    format_label: Callable[[float], str],
) -> LineChart:
    """Build one line per entry of `series`, whose values start at round 1. A None value is skipped."""

    def compute_x(round_number: int) -> float:
        return 100 * (round_number - 1) / (round_count - 1) if round_count > 1 else 50

    lines = {
        name: [
            (compute_x(round_number), 100 * (y_max - value) / (y_max - y_min))
            for round_number, value in enumerate(values, 1)
            if value is not None
        ]
        for name, values in series.items()
    }
    tick_rounds = sorted({1, *(max(1, round_count * quarter // 4) for quarter in range(1, 5))})
    x_ticks = [Tick(compute_x(round_number), str(round_number)) for round_number in tick_rounds]
    return LineChart(lines, x_ticks, _build_y_ticks(y_min, y_max, format_label))


def _build_segments(counts_by_color: Counter[int], y_max: float) -> list[BarSegment]:
    top, segments = 100.0, []
    for color_index, count in sorted(counts_by_color.items()):
        height = 100 * count / y_max
        top -= height
        segments.append(BarSegment(color_index, top, height))
    return segments


def _build_legend(class_counts: Counter[str]) -> list[tuple[str, int]]:
    legend = [(name, class_counts[name]) for name in _COLOR_INDICES if name in class_counts]
    if other_classes := [name for name in class_counts if name not in _COLOR_INDICES]:
        label = other_classes[0] if len(other_classes) == 1 else OTHER_CLASSES_LABEL
        legend.append((label, sum(class_counts[name] for name in other_classes)))
    return legend


def _build_time_ticks(bucket_starts: range, bar_width: float) -> list[Tick]:
    start, bucket_seconds = bucket_starts.start, bucket_starts.step
    span_seconds = len(bucket_starts) * bucket_seconds
    intervals = (
        seconds
        for seconds in _TICK_INTERVALS_SECONDS
        if span_seconds / seconds < _MAX_TIME_TICK_COUNT and seconds >= bucket_seconds
    )
    interval = next(intervals, bucket_seconds * (len(bucket_starts) // 6 + 1))
    date_format = "%b %Y" if span_seconds > 300 * SECONDS_PER_DAY else "%-d %b"
    ticks = []
    for timestamp in range(math.ceil(start / interval) * interval, start + span_seconds, interval):
        label = datetime.fromtimestamp(timestamp, UTC).strftime("%H:%M" if timestamp % SECONDS_PER_DAY else date_format)
        ticks.append(Tick((timestamp - start) / bucket_seconds * bar_width, label))
    return ticks


def _build_y_ticks(y_min: float, y_max: float, format_label: Callable[[float], str]) -> list[Tick]:
    return [Tick(100 - 50 * index, format_label(y_min + (y_max - y_min) * index / 2)) for index in range(3)]
