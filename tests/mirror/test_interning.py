"""Interning of the equal values in decoded records."""

import msgspec

from kueueui.records.interning import Interner
from kueueui.records.snapshot import AnyRecord
from tests.builders import build_job, build_pod_set, build_records, build_workload
from tests.stored import read_recording


def round_trip_records(records):
    return [msgspec.json.decode(msgspec.json.encode(record), type=AnyRecord) for record in records]


def test_interning_preserves_record_values():
    originals = [*read_recording().records, *read_recording("configured").records]
    interner = Interner()
    interned = [interner.intern_record(record) for record in round_trip_records(originals)]
    assert msgspec.json.encode(interned) == msgspec.json.encode(round_trip_records(originals))


def test_job_and_workload_share_one_pod_spec_instance():
    records = build_records(
        build_job(pod_set=build_pod_set(cpu=3)), build_workload("train", build_pod_set(cpu=3)), base=False
    )
    job, workload = map(Interner().intern_record, round_trip_records(records))
    assert job.pod_sets[0].spec is workload.pod_sets[0].spec
