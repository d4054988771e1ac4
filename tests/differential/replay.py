"""Reads and writes recordings, and compares the check's predictions with Kueue's recorded decisions."""

import json
import lzma
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from kueueui.cluster.files import read_manifests, read_snapshot
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.simulation.check.runner import run_check

RECORDINGS_DIRECTORY = Path(__file__).with_name("recordings")


class Decision(NamedTuple):
    """Kueue's response to one submitted job, up to its first admission."""

    starts: bool
    flavors: dict | None = None  # by pod set
    partial: bool = False
    victims: list | None = None


def read_rounds(path: Path) -> list[dict]:
    return [json.loads(line) for line in lzma.decompress(path.read_bytes()).splitlines()]


def write_rounds(path: Path, rounds: Iterable[dict]) -> None:
    """Consecutive rounds are nearly equal, so they are compressed as one stream."""
    lines = (json.dumps(recorded_round, separators=(",", ":"), sort_keys=True) for recorded_round in rounds)
    path.write_bytes(lzma.compress("\n".join(lines).encode()))


def iter_decision_pairs(recorded_round: dict, directory: Path) -> Iterator[tuple[str, Decision, Decision]]:
    """Yield the job, Kueue's decision and the check's prediction for each case. `directory` is for a temporary file."""
    snapshot_path = directory / "snapshot.json"
    snapshot_path.write_bytes(_encode_list(recorded_round["items"]))
    snapshot = read_snapshot([snapshot_path], datetime.fromisoformat(recorded_round["at"]).timestamp())
    cases = recorded_round["cases"]
    manifests = read_manifests(_encode_list([case["object"] for case in cases]), "jobs")
    result = run_check(diagnose_snapshot(snapshot), snapshot.records, manifests.records)
    for case, job in zip(cases, result.jobs, strict=True):
        expected = Decision(*(case[field] for field in Decision._fields)) if case["starts"] else Decision(False)
        yield f"{job.namespace}/{job.name}", expected, _get_predicted_decision(job)


def _encode_list(items: list[dict]) -> bytes:
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items}).encode()


def _get_predicted_decision(job) -> Decision:
    if job.outlook != "starts" and not job.preempts:
        return Decision(False)
    return Decision(
        starts=True,
        flavors={pod_set: sorted(set(flavors)) for pod_set, flavors in job.flavors.items()},
        partial=any(note.code == "partial-admission" for note in job.notes),
        victims=sorted(victim.name for victim in job.preempts),
    )
