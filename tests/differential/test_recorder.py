"""Records a real Kueue on a new seed, and compares the check with it. README.md describes the variables."""

import os
from pathlib import Path

import pytest

from tests.differential.recorder import Recorder
from tests.differential.replay import iter_decision_pairs, write_rounds
from tests.harness.crds import get_minor_version
from tests.harness.environment import KUEUE_RELEASE

SEED = int(os.environ.get("DIFFERENTIAL_SEED") or 1)
TREE_COUNT = int(os.environ.get("DIFFERENTIAL_TREES") or 12)
ROUND_COUNT = 10


@pytest.mark.parametrize("profile", ["borrowing", "fair-sharing"])
def test_check_matches_running_kueue(start_kueue, tmp_path, profile):
    fair_sharing = {"preemptionStrategies": ["LessThanOrEqualToFinalShare", "LessThanInitialShare"]}
    fair_sharing |= {"enable": True} if get_minor_version(KUEUE_RELEASE) < 15 else {}
    is_fair_sharing = profile == "fair-sharing"
    cluster = start_kueue(config={"fairSharing": fair_sharing} if is_fair_sharing else {})

    rounds = list(Recorder(cluster, SEED, TREE_COUNT, is_fair_sharing).record_rounds(ROUND_COUNT))

    output_directory = Path(os.environ.get("DIFFERENTIAL_OUTPUT") or tmp_path)
    write_rounds(output_directory / f"{profile}-{KUEUE_RELEASE}-seed-{SEED}.jsonl.xz", rounds)
    results = [result for recorded_round in rounds for result in iter_decision_pairs(recorded_round, tmp_path)]
    assert len(results) > TREE_COUNT * ROUND_COUNT / 2
    assert {job: actual for job, _, actual in results} == {job: expected for job, expected, _ in results}
