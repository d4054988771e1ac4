"""Converts a queue's history to SVG paths for templates/queues/chart.html.

The viewBox is one unit wide per time step and HEIGHT units high, and the browser stretches it to its container.
Stretching would distort SVG text, so the template renders labels as HTML.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import Literal, NamedTuple

from kueueui.diagnosis.registry import CAUSE_REGISTRY
from kueueui.formatting import (
    capitalize_first,
    format_count,
    format_duration,
    format_hours_unit,
    format_number,
    format_resource_hours,
    format_resource_label,
    format_row_amount,
    format_timestamp,
    is_byte_resource,
)
from kueueui.records.base import Timestamp
from kueueui.records.usage import UsageRow
from kueueui.verdicts.queries.cluster_events import EventType
from kueueui.verdicts.queries.history import UNOBSERVED_CAUSE, History, UseHistory, Values
from kueueui.web.time_axis import TimeAxis

HEIGHT = 100
_CAUSE_CSS_CLASSES = ("series-2", "series-4", "series-5", "series-6", "series-3")
MAX_CAUSES = len(_CAUSE_CSS_CLASSES)
_BAR_WIDTH = 0.8
_TIME_UNITS = (1, 60, 3600, 86400)
_BYTE_UNITS = tuple(1024**exponent for exponent in range(7))


class Series(NamedTuple):
    label: str
    css_classes: str
    shape: Literal["area", "stacked-bars", "line", "bars"]  # areas are stacked too
    values: Values


class Layer(NamedTuple):
    """The SVG path of one Series."""

    label: str
    css_classes: str
    path: str


class Tooltip(NamedTuple):
    """The hover text for consecutive steps that have equal values."""

    first_step: int
    step_count: int
    text: str


@dataclass(frozen=True)
class Chart:
    title: str
    summary: str
    step_count: int
    boundaries: str  # the timestamps at which the steps start and the last one ends, with commas
    y_labels: list[str]  # top, middle, bottom; empty if the chart has no data
    x_labels: list[str]
    layers: list[Layer]
    unrecorded_path: str
    outage_path: str
    marker_path: str
    tooltips: list[Tooltip]


def compute_axis_maximum(max_value: float, units: Sequence[float]) -> float:
    """Return the lowest round number that is at least `max_value` and whose half is also round."""
    unit = max((unit for unit in units if unit <= max_value), default=units[0])
    scaled = max_value / unit
    magnitude = 10.0 ** math.floor(math.log10(scaled))
    factors = (1, 2, 4, 6, 8, 10) if magnitude < 10 else (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10)
    return unit * magnitude * next(factor for factor in factors if factor * magnitude >= scaled * (1 - 1e-9))


def _find_runs(values: Sequence[object]) -> Iterator[tuple[int, int]]:
    """Yield the start index and exclusive end index of each run of equal values."""
    start = 0
    for _, run in groupby(values):
        end = start + len(list(run))
        yield start, end
        start = end


def _build_path(series: Series, baseline: Sequence[float], axis_maximum: float) -> str:
    def format_y(value: float) -> str:
        return f"{HEIGHT * (1 - value / axis_maximum):.1f}"

    values = series.values
    margin = (1 - _BAR_WIDTH) / 2
    if series.shape == "stacked-bars":
        columns = (
            (x, base, base + value) for x, (base, value) in enumerate(zip(baseline, values, strict=True)) if value
        )
        return "".join(
            f"M{x + margin:g} {format_y(base)}V{format_y(top)}h{_BAR_WIDTH}V{format_y(base)}z"
            for x, base, top in columns
        )
    if series.shape == "bars":
        # Bars have a minimum height, so that a zero wait still shows that a job started.
        bars = ((x, max(value, axis_maximum / HEIGHT)) for x, value in enumerate(values) if value is not None)
        return "".join(f"M{x + margin:g} {HEIGHT}V{format_y(value)}h{_BAR_WIDTH}V{HEIGHT}z" for x, value in bars)
    commands = []
    for start, end in _find_runs([value is None for value in values]):
        if values[start] is None:
            continue
        lower_edge = baseline[start:end]
        upper_edge = _stack_values(lower_edge, values[start:end])
        commands.append(f"M{start} {format_y(upper_edge[0])}")
        commands += [f"V{format_y(upper_edge[left])}H{start + right}" for left, right in _find_runs(upper_edge)]
        if series.shape == "area":
            lower_runs = reversed(list(_find_runs(lower_edge)))
            commands += [f"V{format_y(lower_edge[left])}H{start + left}" for left, _ in lower_runs]
            commands.append("z")
    return "".join(commands)


class ChartBuilder:
    """Builds the charts of one History."""

    def __init__(self, history: History) -> None:
        self._history = history
        start, step_seconds = history.start.timestamp(), history.step_seconds
        boundaries = [start + index * step_seconds for index in range(len(history.recorded) + 1)]
        self._axis = TimeAxis(boundaries, history.recorded, history.events)

    def build_usage_chart(self, usage: UseHistory, tenant_label: str) -> Chart:
        """Chart one resource. `tenant_label` is empty if the history covers the whole ClusterQueue."""
        series_list = [Series(tenant_label or "In use", "series-1", "area", usage.used)]
        if tenant_label:
            pairs = zip(usage.used, usage.used_by_all, strict=True)
            used_by_others = [None if total is None else max(0, total - (used or 0)) for used, total in pairs]
            if any(used_by_others):
                series_list.append(Series("Others in the ClusterQueue", "series-other", "area", used_by_others))
        series_list.append(Series("Nominal quota", "", "line", usage.nominal))
        format_value = partial(_format_approximate_amount, usage.resource)
        return _build_chart(
            self._axis,
            title=f"{format_resource_label(usage.resource)} in use",
            summary=f"{format_value(_compute_mean(usage.used))} on average" if any(usage.used) else "None was used",
            series_list=series_list,
            format_value=format_value,
            units=_BYTE_UNITS if is_byte_resource(usage.resource) else (1,),
        )

    def build_pending_chart(self) -> Chart:
        causes = sorted(self._history.pending.items(), key=lambda item: -sum(filter(None, item[1])))
        series_list = [
            Series(get_wait_title(code), css_class, "area", values)
            for css_class, (code, values) in zip(_CAUSE_CSS_CLASSES, causes, strict=False)
        ]
        if remaining := [values for _, values in causes[MAX_CAUSES:]]:
            series_list.append(Series("Other causes", "series-other", "area", _sum_by_step(remaining)))
        if not any(self._history.recorded):
            summary = "Nothing was recorded"
        elif mean := _compute_mean(_sum_by_step([series.values for series in series_list])):
            summary = f"{format_count(_round_for_display(mean), 'job')} on average"
        else:
            summary = "None was seen"
        return _build_chart(
            self._axis,
            title="Pending jobs, by cause",
            summary=summary,
            series_list=series_list,
            format_value=lambda job_count: format_number(_round_for_display(job_count)),
            min_axis_range=2,
        )

    def build_wait_chart(self) -> Chart:
        waits, overall = self._history.waits, self._history.overall_waits
        summary = "No job started"
        if overall.median is not None and overall.p90 is not None:
            percentiles = f"Median {format_duration(overall.median)}, 90% within {format_duration(overall.p90)}"
            summary = f"{percentiles}, of {format_count(overall.started, 'start')}"
        return _build_chart(
            self._axis,
            title="Wait before starting",
            summary=summary,
            series_list=[
                Series("90th percentile", "series-5 translucent", "bars", [wait.p90 for wait in waits]),
                Series("Median", "series-5", "bars", [wait.median for wait in waits]),
            ],
            format_value=format_duration,
            units=_TIME_UNITS,
            min_axis_range=2,
        )

    def build_preemption_chart(self) -> Chart:
        counts = self._history.preemptions
        return _build_chart(
            self._axis,
            title="Preemptions",
            summary=f"{format_number(sum(counts))} in all" if any(counts) else "None was seen",
            series_list=[Series("Jobs preempted", "series-4", "bars", [count or None for count in counts])],
            format_value=format_number,
            min_axis_range=2,
        )

    def build_share_chart(self, shares: Values) -> Chart:
        return _build_chart(
            self._axis,
            title="Fair share",
            summary=f"{format_number(_compute_mean(shares), 0)} on average",
            series_list=[Series("Weighted share", "series-2", "area", shares)],
            format_value=partial(format_number, digits=0),
            min_axis_range=2,
        )


def build_hours_chart(resource: str, step_name: str, boundaries: list[Timestamp], rows: list[UsageRow | None]) -> Chart:
    """Chart the hours of `resource` that were held. `rows` has an item for each step between `boundaries`."""
    unit = format_hours_unit(resource)
    return _build_chart(
        TimeAxis(boundaries, [True] * len(rows)),
        title=f"{capitalize_first(unit)} by {step_name}",
        summary=f"{format_resource_hours(sum(row.hours for row in rows if row), resource)} in all",
        series_list=[
            Series("Within quota", "series-1", "stacked-bars", [row.within_quota_hours if row else 0 for row in rows]),
            Series("Borrowed", "series-2", "stacked-bars", [row.borrowed_hours if row else 0 for row in rows]),
        ],
        format_value=lambda hours: format_resource_hours(hours, resource),
        units=(2**30,) if is_byte_resource(resource) else (1,),
    )


def get_wait_title(code: str | None) -> str:
    """Return the title of a cause code from the history, in which a cause may be unobserved or no longer defined."""
    return (
        CAUSE_REGISTRY[code].title
        if code in CAUSE_REGISTRY
        else "Not observed"
        if code in (None, "", UNOBSERVED_CAUSE)
        else str(code)
    )


def _build_chart(
    axis: TimeAxis,
    *,
    title: str,
    summary: str,
    series_list: list[Series],
    format_value: Callable[[float], str],
    units: Sequence[float] = (1,),
    min_axis_range: float = 0,
) -> Chart:
    zeros = [0.0] * len(axis.recorded)
    stacked, baselines = zeros, []
    for series in series_list:
        if series.shape in ("area", "stacked-bars"):
            baselines.append(stacked)
            stacked = _stack_values(stacked, series.values)
        else:
            baselines.append(zeros)
    max_value = max([*stacked, *(value or 0 for series in series_list for value in series.values)])
    has_data = bool(max_value) or any(series.shape == "bars" and 0 in series.values for series in series_list)
    axis_maximum = compute_axis_maximum(max(max_value, min_axis_range) or 1, units)
    gaps = []
    if series_list and series_list[0].shape == "area":
        gaps = [(start, end) for start, end in _find_runs(axis.recorded) if not axis.recorded[start]]
    outages = [axis.get_event_span(event) for event in axis.events if event.type == EventType.OUTAGE]
    markers = dict.fromkeys(axis.get_event_span(event)[1] for event in axis.events if event.object)
    return Chart(
        title=title,
        summary=summary,
        step_count=len(axis.recorded),
        boundaries=",".join(f"{boundary:.0f}" for boundary in axis.boundaries),
        y_labels=[format_value(axis_maximum), format_value(axis_maximum / 2), "0"] if has_data else [],
        x_labels=axis.format_labels(),
        layers=[
            Layer(series.label, f"{series.shape} {series.css_classes}", _build_path(series, baseline, axis_maximum))
            for series, baseline in zip(series_list, baselines, strict=True)
        ],
        unrecorded_path=_build_band_path(gaps),
        outage_path=_build_band_path(outages),
        marker_path="".join(f"M{x:g} 0V{HEIGHT}" for x in markers),
        tooltips=list(_iter_tooltips(axis, series_list, format_value)),
    )


def _build_band_path(spans: Iterable[tuple[float, float]]) -> str:
    return "".join(f"M{start:g} 0H{end:g}V{HEIGHT}H{start:g}z" for start, end in spans)


def _iter_tooltips(
    axis: TimeAxis, series_list: list[Series], format_value: Callable[[float], str]
) -> Iterator[Tooltip]:
    steps = list(zip(axis.event_lines, *(series.values for series in series_list), strict=True))
    for start, end in _find_runs(steps):
        event_lines, *values = steps[start]
        pairs = zip(series_list, values, strict=True)
        lines = [f"{series.label}: {format_value(value)}" for series, value in pairs if value is not None]
        if lines or event_lines:
            started_at, ended_at = axis.boundaries[start], axis.boundaries[end]
            heading = f"The {format_duration(ended_at - started_at)} from {format_timestamp(started_at)}"
            yield Tooltip(start, end - start, "\n".join([heading, *lines, *event_lines]))


def _stack_values(baseline: Sequence[float], values: Values) -> list[float]:
    return [base + (value or 0) for base, value in zip(baseline, values, strict=True)]


def _round_for_display(value: float) -> float:
    """Round to two decimal places, or to two significant digits below 1."""
    return round(value, 2) if value >= 1 else float(f"{value:.2g}")


def _format_approximate_amount(resource: str, units: float) -> str:
    return format_row_amount(_round_for_display(units), resource)


def _compute_mean(values: Values) -> float:
    return fmean([value for value in values if value is not None] or [0])


def _sum_by_step(value_lists: Sequence[Values]) -> Values:
    return [None if None in values else sum(filter(None, values)) for values in zip(*value_lists, strict=True)]
