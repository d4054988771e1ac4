"""Failures that take too long to reproduce in real time, tested on the readers and the synchronizer directly."""

import time

import pytest
from msgspec.structs import replace

from kueueui.cluster import kinds
from kueueui.cluster.client import Client
from kueueui.cluster.errors import ClusterError
from kueueui.mirror import status, store
from kueueui.mirror.models import MirrorState
from kueueui.mirror.watch_state import WatchState
from kueueui.records.cluster_config import Lease
from kueueui.sync.diagnose import VerdictSynchronizer
from kueueui.sync.mirror.base import FORBIDDEN_EXPIRY_SECONDS, MirrorSession
from kueueui.sync.mirror.reflector import Reflector
from kueueui.verdicts.models import Job
from tests.stored import read_recording


def test_kueue_is_reported_down_only_after_lease_is_observed_expired(db):
    snapshot = read_recording("controller-down")
    [lease] = [record for record in snapshot.records if isinstance(record, Lease)]
    store.put_records(snapshot.records)
    synchronizer = VerdictSynchronizer(lambda: None)

    def is_reported_down(lease_checked_at):
        mirror_state = status.read_mirror_state()
        mirror_state.lease_checked_at = lease_checked_at
        synchronizer.apply_mirror_changes(
            mirror_state, replace(status.build_status(mirror_state), now=lease.renewed_at + 3600)
        )
        return Job.objects.filter(causes__contains=",kueue-not-running,").exists()

    assert not is_reported_down(lease.renewed_at + 1)
    assert is_reported_down(lease.renewed_at + 3600)


@pytest.fixture
def reflector(cluster):
    """A PriorityClass reflector whose cursor is ahead of the server, as after an etcd restore."""
    session = MirrorSession(Client(str(cluster.write_kubeconfig())), MirrorState())
    watch_state = WatchState(
        "PriorityClass",
        api_version="scheduling.k8s.io/v1",
        cursor=str(2**40),
        last_event=(2**40, ""),
        listed_at=time.time(),
    )
    return Reflector(session, watch_state, kinds.get_kind("PriorityClass"))


def test_cursor_ahead_of_server_triggers_relist(reflector):
    reflector.session.stopped.set()  # run() then returns after its first update
    reflector.run()
    [update] = reflector.dequeue_updates(is_ready=lambda update: True)
    assert "system-node-critical" in [record.name for record in update.records]


def test_records_are_discarded_after_forbidden_expiry(reflector, time_machine):
    reflector.handle_error(ClusterError("forbidden", 403))
    assert [update.retained_uids for update in reflector.dequeue_updates(is_ready=lambda update: True)] == [None]
    time_machine.move_to(time.time() + FORBIDDEN_EXPIRY_SECONDS + 1)
    reflector.handle_error(ClusterError("forbidden", 403))
    assert () in [update.retained_uids for update in reflector.dequeue_updates(is_ready=lambda update: True)]
    assert reflector.watch_state.listed_at is None
