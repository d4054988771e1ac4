"""Tests of EventRecorder against an API server, with the shipped events role and a frozen clock."""

import time

import pytest
import time_machine
from msgspec.structs import replace

from kueueui.actions import executor
from kueueui.actions.events.models import WarningEvent
from kueueui.actions.events.reconciler import GRACE_SECONDS, UPDATE_DELAY_SECONDS
from kueueui.actions.events.recorder import BACKOFF_SECONDS, BATCH_SIZE, RENEW_SECONDS, RETRY_SECONDS, EventRecorder
from kueueui.mirror.lease import LeaseLostError
from kueueui.mirror.models import MirrorState
from kueueui.mirror.store import put_records
from kueueui.mirror.watch_state import WatchState, encode_watch_states
from kueueui.records.base import PRIORITY_LABEL, QUEUE_LABEL, OwnerReference
from kueueui.records.cluster_config import PriorityClass
from kueueui.records.jobs import Event, Job
from kueueui.records.queues import ClusterQueue, LocalQueue
from kueueui.records.snapshot import Changes
from kueueui.verdicts.store.writer import VerdictWriter
from tests.harness import find_free_port, make_unique_name
from tests.harness.policies import enforce_policy

MISSING_CLASS_REASON = "WorkloadPriorityClassNotFound"
LOW_PRIORITY_CLASS = PriorityClass(kind="WorkloadPriorityClass", name="low", uid="low")


class RecorderEnvironment:
    """Writes records directly to the mirror and the verdict store. Only the events are sent to the API server."""

    def __init__(self, cluster, clock):
        self.cluster, self.clock, self.verdict_writer, self.watch_states = cluster, clock, VerdictWriter(), []
        self.restart_recorder()
        self.apply_records(ClusterQueue(kind="ClusterQueue", name="pool", uid="pool", namespace_selector=()))
        self.namespace = self.create_namespace()

    def restart_recorder(self):
        self.recorder = EventRecorder(lambda: None)

    def create_namespace(self):
        name = self.cluster.create_namespace()
        self.apply_records(LocalQueue(kind="LocalQueue", name="main", namespace=name, uid=name, cluster_queue="pool"))
        return name

    def build_job(self, name="train", priority_class="low", namespace=""):
        labels = {QUEUE_LABEL: "main", PRIORITY_LABEL: priority_class}
        type_fields = {"kind": "Job", "api_version": "batch/v1", "framework": "batch/job", "resource": "jobs"}
        identity = {"name": name, "namespace": namespace or self.namespace, "uid": make_unique_name(name)}
        return Job(**type_fields, **identity, labels=labels, suspended=True, created_at=time.time())

    def apply_records(self, *records, removed=()):
        put_records(records)
        self.verdict_writer.apply(Changes(time.time(), changed=records, removed=removed))

    def advance_clock(self, seconds=GRACE_SECONDS, diagnosis_age=0):
        """Run the recorder, advance the clock by `seconds`, and run the recorder again."""
        for shift_seconds in (0, seconds + 0.01):
            self.clock.shift(shift_seconds)
            now = time.time()
            MirrorState.objects.update(
                heartbeat_at=now, diagnosed_at=now - diagnosis_age, watch_states=encode_watch_states(self.watch_states)
            )
            self.recorder.run_once()

    def list_events(self, namespace=""):
        return self.cluster.list_objects("v1", "Event", namespace or self.namespace)


@pytest.fixture(scope="module")
def events_kubeconfig(cluster):
    user = cluster.create_user()
    cluster.bind_shipped_roles(user, "events")
    return str(cluster.write_kubeconfig(user))


@pytest.fixture
def env(db, cluster, settings, events_kubeconfig):
    settings.KUEUEUI_KUBECONFIG = events_kubeconfig
    with time_machine.travel(time.time(), tick=False) as clock:
        yield RecorderEnvironment(cluster, clock)


def test_event_is_sent_after_grace_period(env):
    job = env.build_job(priority_class="lwo")
    env.apply_records(LOW_PRIORITY_CLASS, job)
    env.advance_clock(GRACE_SECONDS / 2)
    assert env.list_events() == []
    env.advance_clock()
    (event,) = env.list_events()
    assert (event["type"], event["reason"], event["involvedObject"]["uid"]) == (
        "Warning",
        MISSING_CLASS_REASON,
        job.uid,
    )
    assert event["message"].startswith('WorkloadPriorityClass "lwo" not found.')
    assert 'Did you mean "low"?' in event["message"]
    assert "http" not in event["message"]


@pytest.mark.parametrize("resolution", ["class", "deletion"])
def test_no_event_when_cause_clears_within_grace_period(env, resolution):
    job = env.build_job()
    env.apply_records(job)
    env.advance_clock(GRACE_SECONDS / 2)
    if resolution == "class":
        env.apply_records(LOW_PRIORITY_CLASS)
    else:
        env.apply_records(removed=[job.uid])
    env.advance_clock(RENEW_SECONDS)
    assert (env.list_events(), WarningEvent.objects.count()) == ([], 0)


def test_restart_does_not_resend_and_database_loss_does_not_duplicate(env):
    env.apply_records(env.build_job())
    env.advance_clock()
    before = env.list_events()
    env.restart_recorder()
    env.advance_clock(60)
    assert env.list_events() == before
    WarningEvent.objects.all().delete()
    env.restart_recorder()
    env.advance_clock()
    assert [event["metadata"]["uid"] for event in env.list_events()] == [before[0]["metadata"]["uid"]]


def test_event_is_renewed_only_while_cause_persists(env):
    env.apply_records(env.build_job())
    env.advance_clock()
    (first,) = env.list_events()
    env.advance_clock(RENEW_SECONDS)
    (renewed,) = env.list_events()
    assert renewed["firstTimestamp"] == first["firstTimestamp"] < renewed["lastTimestamp"]
    env.cluster.delete(renewed)
    env.advance_clock(RENEW_SECONDS)
    (recreated,) = env.list_events()
    env.apply_records(LOW_PRIORITY_CLASS)
    env.advance_clock(RENEW_SECONDS)
    assert env.list_events() == [recreated]


def test_changed_message_updates_event_and_recreated_job_gets_new_event(env):
    job = env.build_job()
    env.apply_records(job)
    env.advance_clock()
    env.apply_records(replace(job, labels=job.labels | {PRIORITY_LABEL: "high"}))
    env.advance_clock(UPDATE_DELAY_SECONDS)
    assert ['"high"' in event["message"] for event in env.list_events()] == [True]
    env.apply_records(env.build_job(), removed=[job.uid])
    env.advance_clock()
    assert len({event["involvedObject"]["uid"] for event in env.list_events()}) == 2


def test_event_is_skipped_when_kueue_has_equivalent_event(env):
    reported_job, unreported_job = env.build_job("reported"), env.build_job("unreported")
    reference = OwnerReference("Job", reported_job.name, reported_job.uid)
    kueue_event = Event(
        kind="Event",
        name="any",
        namespace=reported_job.namespace,
        uid="e",
        involved_object=reference,
        reason=MISSING_CLASS_REASON,
    )
    env.apply_records(reported_job, unreported_job, kueue_event)
    env.advance_clock()
    env.advance_clock(RETRY_SECONDS)
    assert [event["involvedObject"]["name"] for event in env.list_events()] == ["unreported"]


@pytest.mark.parametrize(
    ("watch_states", "diagnosis_age"),
    [
        ([WatchState("WorkloadPriorityClass", state="failing", listed_at=1, current_at=2**40)], 0),
        ([WatchState("WorkloadPriorityClass", state="starting", listed_at=1, current_at=2**40)], 0),
        ([WatchState("Workload", state="forbidden")], 0),
        ([], 20),
    ],
)
def test_no_event_while_mirror_is_stale_or_kind_is_unread(env, watch_states, diagnosis_age):
    env.apply_records(env.build_job())
    env.watch_states = watch_states
    env.advance_clock(60, diagnosis_age)
    env.watch_states = []
    env.advance_clock(GRACE_SECONDS / 2)
    assert env.list_events() == []
    env.advance_clock()
    assert len(env.list_events()) == 1


def test_bulk_events_are_rate_limited_without_delaying_other_namespace(env, monkeypatch):
    other_namespace, sent = env.create_namespace(), []
    env.apply_records(env.build_job(namespace=other_namespace))
    env.advance_clock(0)
    env.apply_records(*(env.build_job(f"bulk-{number}") for number in range(4 * BATCH_SIZE)))
    env.advance_clock()
    assert (len(env.list_events()), len(env.list_events(other_namespace))) == (BATCH_SIZE - 1, 1)
    post_event = executor.post_event
    monkeypatch.setattr(executor, "post_event", lambda event: sent.append(event) or post_event(event))
    for _ in range(3):
        env.advance_clock(0)
    assert (len(env.list_events()), len(sent)) == (4 * BATCH_SIZE, 3 * BATCH_SIZE + 1)


def test_error_in_one_namespace_does_not_block_others(env, caplog):
    missing_namespace = make_unique_name("missing")
    env.apply_records(env.build_job())
    env.advance_clock(0)
    env.apply_records(*(env.build_job(f"job-{number}", namespace=missing_namespace) for number in range(2)))
    env.advance_clock()
    env.advance_clock(0)
    assert (len(env.list_events()), caplog.text.count("Cannot write a Warning event")) == (1, 1)
    env.cluster.create_namespace(missing_namespace)
    env.advance_clock(RETRY_SECONDS)
    assert sum(event["reason"] == MISSING_CLASS_REASON for event in env.list_events(missing_namespace)) == 2


def test_event_is_sent_after_api_server_outage(env, settings, events_kubeconfig):
    env.apply_records(env.build_job())
    settings.KUEUEUI_KUBECONFIG = str(env.cluster.write_kubeconfig(server=f"https://127.0.0.1:{find_free_port()}"))
    env.advance_clock()
    settings.KUEUEUI_KUBECONFIG = events_kubeconfig
    env.apply_records(env.build_job("second"))
    env.advance_clock(BACKOFF_SECONDS / 2)
    assert env.list_events() == []
    env.advance_clock(RETRY_SECONDS)
    assert len(env.list_events()) == 2


def test_recorder_sends_nothing_after_losing_lease(env):
    def raise_lease_lost():
        raise LeaseLostError

    env.apply_records(env.build_job())
    env.advance_clock(0)
    env.recorder = EventRecorder(raise_lease_lost)
    with pytest.raises(LeaseLostError):
        env.advance_clock()
    assert env.list_events() == []


def test_owner_with_invalid_name_gets_event(env):
    env.apply_records(env.build_job("team/Train"))
    env.advance_clock()
    assert [event["involvedObject"]["name"] for event in env.list_events()] == ["team/Train"]


@pytest.mark.parametrize("reason", ["Invalid", "Forbidden"])
def test_rejected_event_does_not_delay_other_events(env, monkeypatch, reason):
    other_namespace, attempts, post_event = env.create_namespace(), [], executor.post_event
    monkeypatch.setattr(executor, "post_event", lambda event: attempts.append(event) or post_event(event))
    env.apply_records(env.build_job("older"))
    env.advance_clock(0)
    env.apply_records(env.build_job("rejected"))
    with enforce_policy(env.cluster, env.namespace, "", "events", 'object.involvedObject.name == "rejected"', reason):
        env.advance_clock()
        env.apply_records(env.build_job("newer"), env.build_job(namespace=other_namespace))
        env.advance_clock()
        assert sorted(event["involvedObject"]["name"] for event in env.list_events()) == ["newer", "older"]
        assert len(env.list_events(other_namespace)) == 1
        env.advance_clock(RETRY_SECONDS)
    assert len(attempts) == 4
