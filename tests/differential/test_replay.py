"""The check predicts every recorded decision of a real Kueue."""

import pytest

from tests.differential.replay import RECORDINGS_DIRECTORY, iter_decision_pairs, read_rounds


@pytest.mark.parametrize("path", sorted(RECORDINGS_DIRECTORY.glob("*.jsonl.xz")), ids=lambda path: path.name[:-9])
def test_check_matches_recording(path, tmp_path):
    results = [result for item in read_rounds(path) for result in iter_decision_pairs(item, tmp_path)]
    assert any(expected.victims for _, expected, _ in results)
    assert {job: actual for job, _, actual in results} == {job: expected for job, expected, _ in results}
