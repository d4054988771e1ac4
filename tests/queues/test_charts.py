"""The SVG charts of a queue's history."""

from datetime import UTC, datetime

import pytest

from kueueui.verdicts.queries.history import History, UseHistory, Waits
from kueueui.web.charts import MAX_CAUSES, ChartBuilder, compute_axis_maximum

NO_WAITS = Waits(0, None, None)


def create_builder(**fields):
    defaults = {"recorded": [False, True, True, True], "use": [], "pending": {}, "preemptions": [0] * 4}
    defaults |= {"waits": [NO_WAITS] * 4, "overall_waits": NO_WAITS}
    return ChartBuilder(History(datetime(2026, 5, 4, tzinfo=UTC), 60, **defaults | fields))


@pytest.mark.parametrize(
    ("max_value", "expected"), [(0.3, 0.4), (1, 1), (3, 4), (8, 8), (8.1, 10), (15.6, 16), (64, 80)]
)
def test_axis_maximum_is_a_round_number(max_value, expected):
    assert compute_axis_maximum(max_value, [1]) == pytest.approx(expected)


def test_usage_is_stacked_and_unrecorded_steps_are_gaps():
    chart = create_builder().build_usage_chart(
        UseHistory("a100", "cpu", [None, 2, 2, 4], [None, 4, 4, 4], [None, 8, 8, 8]), "Yours"
    )
    assert chart.y_labels == ["8 CPU", "4 CPU", "0"]
    assert [layer.path for layer in chart.layers] == [
        "M1 75.0V75.0H3V50.0H4V100.0H1z",
        "M1 50.0V50.0H4V50.0H3V75.0H1z",
        "M1 0.0V0.0H4",
    ]
    assert chart.unrecorded_path == "M0 0H1V100H0z"
    assert [(x, width, text.splitlines()[1]) for x, width, text in chart.tooltips] == [
        (1, 2, "Yours: 2 CPU"),
        (3, 1, "Yours: 4 CPU"),
    ]


def test_memory_axis_uses_binary_units():
    used = [None, *[3.0 * 2**30] * 3]
    assert create_builder().build_usage_chart(UseHistory("a100", "memory", used, used, used), "").y_labels == [
        "4 GiB",
        "2 GiB",
        "0",
    ]


def test_causes_beyond_limit_are_merged_into_one_series():
    chart = create_builder(
        pending={f"cause-{count}": [None, count, count, count] for count in range(1, MAX_CAUSES + 3)}
    ).build_pending_chart()
    assert [layer.label for layer in chart.layers[-2:]] == ["cause-3", "Other causes"]
    assert chart.tooltips[0][2].endswith("Other causes: 3")


def test_zero_waits_have_bars_and_empty_charts_have_no_axis():
    zero_wait = Waits(1, 0, 0)
    assert create_builder(waits=[NO_WAITS] * 3 + [zero_wait], overall_waits=zero_wait).build_wait_chart().layers[1].path
    assert not any(
        chart.y_labels
        for chart in (
            create_builder().build_wait_chart(),
            create_builder().build_pending_chart(),
            create_builder().build_preemption_chart(),
        )
    )
