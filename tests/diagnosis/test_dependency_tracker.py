"""Computations that read the same keys share a read set. Each must still be invalidated and freed separately."""

from contextlib import suppress
from unittest.mock import Mock

import pytest

from kueueui.diagnosis.state.dependency_tracker import DependencyTracker


def track_keys(tracker, dependent, *keys):
    tracker.track_reads(dependent, lambda: tracker.current_reads.update(keys))


@pytest.mark.parametrize("unchanged_count", [1, 20])
def test_dependent_that_leaves_a_shared_read_set_is_invalidated_only_by_its_new_keys(unchanged_count):
    tracker = DependencyTracker()
    for dependent in ("changed", *range(unchanged_count), "removed"):
        track_keys(tracker, dependent, "queue")
    track_keys(tracker, "changed", "class")
    tracker.remove_dependent("removed")

    tracker.invalidate_key("queue")
    assert tracker.pop_invalidated() == set(range(unchanged_count))
    tracker.invalidate_key("class")
    assert tracker.pop_invalidated() == {"changed"}


def test_memoized_result_is_freed_with_its_last_reader_although_another_shares_its_read_set():
    tracker = DependencyTracker()
    compute = Mock(side_effect=lambda: tracker.current_reads.add("queue"))
    for dependent, memo_key in (("first", "small"), ("second", "small"), ("third", "large")):
        tracker.track_reads(dependent, tracker.get_or_compute, memo_key, compute)
    assert compute.call_count == 2

    tracker.remove_dependent("first")
    tracker.get_or_compute("small", compute)
    assert compute.call_count == 2
    tracker.remove_dependent("second")
    tracker.get_or_compute("small", compute)
    assert compute.call_count == 3
    tracker.invalidate_key("queue")
    assert tracker.pop_invalidated() == {"third"}


def test_dependent_that_handles_an_error_depends_on_the_reads_of_the_failed_computation():
    tracker = DependencyTracker()

    def raise_after_read():
        tracker.current_reads.add("queue")
        raise ValueError

    def handle_error():
        with suppress(ValueError):
            tracker.get_or_compute("rule", raise_after_read)

    tracker.track_reads("job", handle_error)
    tracker.invalidate_key("queue")
    assert tracker.pop_invalidated() == {"job"}


def test_invalidated_result_reuses_its_valid_parts():
    tracker, computed_keys = DependencyTracker(), []

    def read_key(key):
        computed_keys.append(key)
        tracker.current_reads.add(key)

    def read_parts():
        return [tracker.get_or_compute(("part", key), read_key, key) for key in range(20)]

    tracker.track_reads("catalog", tracker.get_or_compute, "parts", read_parts)
    computed_keys.clear()
    tracker.invalidate_key(7)
    tracker.track_reads("catalog", tracker.get_or_compute, "parts", read_parts)
    assert computed_keys == [7]
