"""The usage of a replayed watch stream equals what its Workloads' own conditions give."""

import gzip
import json

import pytest

from kueueui.cluster.files import read_history
from kueueui.sync.replay import replay_history
from tests.accounts.clients import create_operator_client
from tests.harness import get_recording_path
from tests.verdicts.expected_usage import compute_expected_hours, read_reported_hours


# The jobs of `defaults` are preempted, evicted and deactivated. With 3 batches, most admissions begin and end in one.
@pytest.mark.parametrize(("name", "resource"), [("traffic", "nvidia.com/gpu"), ("defaults", "cpu")])
def test_hours_of_each_namespace_match_the_workload_conditions(db, settings, name, resource):
    settings.KUEUEUI_SOURCE = "file"
    path = get_recording_path(name, "watch.jsonl.gz")
    snapshot, history = read_history([path])
    replay_history(history, snapshot.coverage, snapshot.now, batch_count=3)
    events = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    expected_hours = compute_expected_hours(events, resource, snapshot.now)
    assert len(expected_hours) >= 4
    assert read_reported_hours(create_operator_client(), resource) == pytest.approx(expected_hours, rel=0.001, abs=2e-6)
