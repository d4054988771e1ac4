"""Helpers that populate the test database in the same way as the sync steps."""

from pathlib import Path

from kueueui.cluster.files import read_snapshot
from kueueui.mirror.store import put_records
from kueueui.records.snapshot import Changes
from kueueui.verdicts.store.writer import VerdictWriter

RECORDINGS = Path(__file__).parent / "recordings"


def read_recording(name="defaults", file="cluster.json.gz"):
    return read_snapshot([str(RECORDINGS / name / file)])


def store_snapshot(snapshot):
    """Mirror and diagnose `snapshot`. Returns the VerdictWriter, to which a test can apply further changes."""
    put_records(snapshot.records)
    writer = VerdictWriter()
    writer.apply(Changes(snapshot.now, snapshot.coverage, snapshot.records))
    return writer
