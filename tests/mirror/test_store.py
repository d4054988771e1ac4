"""The mirror's rows, leases, status and retention, in the test database."""

import time
from datetime import timedelta
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection
from django.utils import timezone
from msgspec.structs import replace

from kueueui.mirror import status, store
from kueueui.mirror.change_stream import ChangeStream, CursorExpiredError, Delta
from kueueui.mirror.cluster_identity import describe_cluster_mismatch
from kueueui.mirror.lease import LeaseLostError, LeaseManager
from kueueui.mirror.models import MirroredObject, MirrorState, StepLease
from kueueui.mirror.queries import decode_record, find_record, iter_pod_bodies, load_records
from kueueui.mirror.schema_version import get_schema_version
from kueueui.mirror.watch_state import WatchState, encode_watch_states
from kueueui.records.base import OwnerReference
from kueueui.records.cluster_config import Namespace
from kueueui.records.jobs import Workload
from kueueui.records.pods import OtherPod, Pod, PodSpec
from kueueui.sync.runner import MAX_BACKOFF_SECONDS, Backoff

WORKLOAD = Workload(kind="Workload", namespace="vision", name="train", uid="1")


def delete_records(*records):
    with store.open_batch() as batch:
        batch.delete_records([record.uid for record in records])


@pytest.fixture
def read_deltas(db):
    """Store WORKLOAD, and return a function that reads the deltas since its previous call."""
    stream = ChangeStream()
    store.put_records([WORKLOAD])
    assert stream.read_changes(status.read_mirror_state()).deltas == [Delta([WORKLOAD], [])]
    return lambda: stream.read_changes(status.read_mirror_state()).deltas


def test_unchanged_record_and_unknown_deletion_produce_no_delta(read_deltas):
    store.put_records([WORKLOAD])
    delete_records(replace(WORKLOAD, uid="unknown"))
    assert read_deltas() == []


def test_deletion_is_reported_once(read_deltas):
    delete_records(WORKLOAD)
    assert read_deltas() == [Delta([], ["1"])]
    assert read_deltas() == []
    assert find_record("Workload", "vision", "train") is None


def test_final_update_is_reported_before_deletion(read_deltas):
    deactivated = replace(WORKLOAD, active=False)
    store.put_records([deactivated])
    delete_records(deactivated)
    assert read_deltas() == [Delta([deactivated], []), Delta([], ["1"])]


def test_object_created_and_deleted_after_owner_deletion_is_not_reported_as_changed(read_deltas):
    delete_records(WORKLOAD)
    read_deltas()
    orphan = replace(WORKLOAD, uid="2", owners=(OwnerReference("Job", "train", WORKLOAD.uid),))
    store.put_records([orphan])
    delete_records(orphan)
    assert read_deltas() == [Delta([], ["2"])]


def test_recreated_object_never_coexists_with_predecessor(read_deltas):
    recreated = replace(WORKLOAD, uid="2")
    deactivated = replace(WORKLOAD, active=False)
    store.put_records([deactivated, recreated])
    delete_records(WORKLOAD)
    assert read_deltas() == [Delta([deactivated], []), Delta([recreated], ["1"])]


def test_stream_expires_when_unread_tombstone_is_dropped(read_deltas, time_machine):
    delete_records(WORKLOAD)
    time_machine.move_to(time.time() + 2 * store.TOMBSTONE_SECONDS)
    with store.open_batch() as batch:
        batch.drop_tombstones()
    with pytest.raises(CursorExpiredError):
        read_deltas()


def test_namespace_filter_includes_cluster_scoped_records(db):
    namespace = Namespace(kind="Namespace", name="vision", uid="n")
    store.put_records([WORKLOAD, namespace, replace(WORKLOAD, namespace="speech", uid="2")])
    assert sorted(record.uid for record in load_records(namespaces=["vision"])) == ["1", "n"]
    assert load_records(kinds=["Namespace"]) == [namespace]


def test_pods_are_found_by_node_after_binding_and_after_migration(db):
    def list_pod_uids(*node_names):
        return sorted(decode_record(body).uid for body in iter_pod_bodies(node_names))

    pod = Pod(kind="Pod", namespace="vision", name="train-0", uid="job-pod", spec=PodSpec())
    other_pod = OtherPod(kind="Pod", name="", uid="other-pod", node="n2", spec=PodSpec())
    store.put_records([WORKLOAD, pod, other_pod])
    assert list_pod_uids("", "n1") == []
    store.put_records([replace(pod, node="n1")])
    assert list_pod_uids("n1") == ["job-pod"]

    MirroredObject.objects.update(node=None)
    migration = import_module("kueueui.mirror.migrations.0005_pod_node")
    migration.fill_node_column(apps, SimpleNamespace(connection=connection))
    assert list_pod_uids(*(f"n{index}" for index in range(1001))) == ["job-pod", "other-pod"]
    delete_records(other_pod)
    assert list_pod_uids("n2") == []


def test_lease_transfers_only_after_expiry_and_fences_old_holder(db):
    first_manager, second_manager = LeaseManager(), LeaseManager()
    with first_manager.hold_lease("step") as old_lease:
        with second_manager.hold_lease("step") as contended_lease:
            assert contended_lease is None
        StepLease.objects.update(expires_at=timezone.now() - timedelta(minutes=1))
        with second_manager.hold_lease("step") as new_lease:
            with pytest.raises(LeaseLostError), store.open_batch(old_lease.verify_ownership) as batch:
                batch.upsert_records([WORKLOAD])
            assert (old_lease.active, new_lease.active, load_records()) == (False, True, [])
    first_manager.close()
    second_manager.close()
    assert not StepLease.objects.exists()


def build_test_status(*watch_states, heartbeat_age=1, diagnosis_age=1):
    now = time.time()
    return status.build_status(
        MirrorState(
            schema_version=get_schema_version(),
            watch_states=encode_watch_states(watch_states),
            heartbeat_at=now - heartbeat_age,
            diagnosed_at=now - diagnosis_age,
        )
    )


CURRENT_JOB_WATCH = WatchState("Job", state="current", listed_at=1)


def test_never_listed_kind_is_unread_but_absent_kind_is_not():
    mirror_status = build_test_status(
        CURRENT_JOB_WATCH, WatchState("RayJob", state="absent", listed_at=1), WatchState("Node", state="forbidden")
    )
    assert list(mirror_status.coverage.unread) == ["Node"]
    assert mirror_status.coverage.stale == {}
    assert mirror_status.stale is False


def test_failing_kind_sets_as_of_for_whole_mirror():
    mirror_status = build_test_status(
        CURRENT_JOB_WATCH, WatchState("Node", state="failing", problem="down", listed_at=1, current_at=100)
    )
    assert (mirror_status.coverage.stale, mirror_status.as_of, mirror_status.stale) == ({"Node": 100}, 100, True)


@pytest.mark.parametrize("age_parameter", ["heartbeat_age", "diagnosis_age"])
def test_status_is_stale_when_mirror_or_diagnose_step_stops(age_parameter):
    assert build_test_status(CURRENT_JOB_WATCH, **{age_parameter: 60}).stale


def test_status_uses_one_query(db, django_assert_num_queries):
    with django_assert_num_queries(1):
        assert not status.get_current_status().synced


@pytest.mark.parametrize(
    ("stored", "actual", "is_same_cluster"),
    [
        (("", ""), ("uid", "a"), True),
        (("uid", "a"), ("uid", "b"), True),
        (("uid", "a"), ("other", "a"), False),
        (("uid", "a"), ("", "a"), True),
        (("", "a"), ("uid", "b"), False),
    ],
)
def test_cluster_is_identified_by_uid_or_else_server_url(stored, actual, is_same_cluster):
    message = describe_cluster_mismatch(MirrorState(cluster_uid=stored[0], server=stored[1]), *actual)
    assert (message == "") is is_same_cluster


def test_backoff_grows_to_maximum_and_respects_min_delay():
    backoff = Backoff()
    delays = [backoff.get_next_delay() for _ in range(2000)]
    assert delays[:6] == sorted(delays[:6])
    assert MAX_BACKOFF_SECONDS / 2 <= delays[-1] <= MAX_BACKOFF_SECONDS
    assert backoff.get_next_delay(min_delay=120) >= 120


def test_watch_states_of_another_schema_version_are_ignored():
    assert status.build_status(MirrorState(schema_version="older", watch_states="unreadable")).kinds == ()
