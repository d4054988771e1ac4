"""The sample cluster that `serve` shows when there is no kubeconfig. It is a watch stream, which `--from` also reads.

The company is fictional, and `kueueui.sample.generator` simulates its jobs.
"""

import sys
from pathlib import Path

lazy from kueueui.cluster.files import read_history
lazy from kueueui.sync.replay import replay_history

SAMPLE_PATH = Path(__file__).with_name("cluster.jsonl.gz")
# In seconds. Past estimates only score the accuracy, and making them for every batch would double the time to load.
_STEP_INTERVALS = {"estimates": 4 * 3600, "retention": 7 * 86_400}


def load_sample() -> None:
    """Replay the sample into the database. Requires `django.setup()`."""
    snapshot, changes = read_history([SAMPLE_PATH])
    # The stream has few distinct times, and each is chosen to be a batch of its own.
    replay_history(changes, snapshot.coverage, snapshot.now, batch_count=sys.maxsize, step_intervals=_STEP_INTERVALS)
