"""The reference barrier, for batches that are too large to provoke reliably through a watch."""

from unittest.mock import Mock

from kueueui.sync.mirror import references
from tests.builders import build_records
from tests.web.helpers import build_job_with_missing_class


def wait_for_batch(monkeypatch, class_exists):
    """Pass 100 jobs with distinct classes through a barrier whose class watch is silent, and return that watch."""
    monkeypatch.setattr(references, "WATCH_LAG_SECONDS", 0)
    monkeypatch.setattr(references, "RECONNECT_TIMEOUT_SECONDS", 0)
    barrier = references.ReferenceBarrier()
    watch = barrier.watches["WorkloadPriorityClass", ""] = Mock(**{"fetch_exists.return_value": class_exists})
    jobs = (build_job_with_missing_class(f"job-{index}", f"class-{index}") for index in range(100))
    barrier.wait_for_references(build_records(*jobs, base=False))
    return watch


def test_every_reference_of_a_large_batch_is_confirmed_missing(monkeypatch):
    watch = wait_for_batch(monkeypatch, class_exists=False)
    assert (watch.fetch_exists.call_count, watch.abort_watch.call_count) == (100, 0)


def test_watch_that_does_not_recover_delays_a_batch_once(monkeypatch):
    assert wait_for_batch(monkeypatch, class_exists=True).abort_watch.call_count == 1
