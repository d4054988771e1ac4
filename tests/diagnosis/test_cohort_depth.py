"""Cohort trees at and beyond MAX_COHORT_DEPTH."""

import pytest

from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.snapshot import Snapshot
from kueueui.scheduler.resource_node import MAX_COHORT_DEPTH
from tests.builders import (
    NOW,
    build_cluster_queue,
    build_local_queue,
    build_object,
    build_pod_set,
    build_records,
    build_workload,
    get_cause_codes,
)


@pytest.mark.parametrize(
    ("depth", "expected_code"),
    [(MAX_COHORT_DEPTH, "awaiting-kueue"), (MAX_COHORT_DEPTH + 1, "unknown"), (5000, "unknown")],
)
@pytest.mark.parametrize("queue_name", ["leaf", "top"])
def test_borrowing_is_unknown_in_a_tree_beyond_the_depth_limit(depth, expected_code, queue_name):
    cohorts = [build_object("Cohort", f"c{level}", spec={"parentName": f"c{level - 1}"}) for level in range(1, depth)]
    records = build_records(
        *cohorts,
        build_cluster_queue("leaf", cohortName=f"c{depth - 1}"),
        build_cluster_queue("top", cohortName="c0"),
        build_local_queue(cluster_queue=queue_name),
        build_workload("borrower", build_pod_set(cpu=16)),
    )
    (verdict,) = diagnose_snapshot(Snapshot(records, NOW)).iter_verdicts()
    assert (verdict.state, get_cause_codes(verdict)) == ("waiting", [expected_code])
