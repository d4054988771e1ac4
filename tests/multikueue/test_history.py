"""The timeline, usage, notifications and Warning events of a job that a manager dispatches."""

import time

import pytest

from kueueui.actions.events.messages import build_events
from kueueui.actions.events.models import WarningEvent
from kueueui.actions.events.reconciler import reconcile_events
from kueueui.diagnosis.render.verdict import to_datetime
from kueueui.diagnosis.state.worker_index import RESTART_GRACE_SECONDS
from kueueui.mirror.queries import find_record
from kueueui.notifications.step import WORKER_TIMEOUT_SECONDS
from kueueui.records.snapshot import Changes, Coverage
from kueueui.sync.workers.publisher import WorkerPublisher, report_problem
from kueueui.verdicts.models import Job
from tests.accounts.clients import create_operator_client
from tests.builders import (
    build_admitted_workload,
    build_cluster_queue,
    build_engine,
    build_local_queue,
    build_object,
    build_pod,
    build_records,
)
from tests.harness.receivers import WebhookReceiver
from tests.multikueue.builders import COPY_LABELS, WORKLOAD_NAME, build_copy, build_managed_job, build_manager
from tests.notifications.environment import NotifyEnvironment
from tests.verdicts.lifecycle import START, JobObjects, MirroredCluster
from tests.verdicts.test_admissions import JOB_URL, list_admissions

WORKERS = ("east", "west")
STOPPED = build_cluster_queue(stopPolicy="Hold")
HOLDER = build_admitted_workload("private-job", cpu=8)
ALL_EVENTS = {"on": ["blocked", "started", "preempted", "failed", "finished"]}


class DispatchedJob(JobObjects):
    """The job "train" on the manager. `copy` is its Job and Workload on the worker that admits it."""

    def __init__(self, created_at):
        super().__init__("train", created_at)
        self.job["spec"]["managedBy"] = build_managed_job()["spec"]["managedBy"]
        self.copy = JobObjects("train", created_at, labels=COPY_LABELS)
        self.workload["metadata"]["name"] = self.copy.workload["metadata"]["name"] = WORKLOAD_NAME
        self.copy.workload["metadata"]["labels"] = COPY_LABELS

    def _set_dispatch_status(self, check_state, **status):
        self.workload["status"] |= {"admissionChecks": [{"name": "dispatch", "state": check_state}], **status}
        return self

    def reserve_quota(self, timestamp):
        self.workload["status"]["admission"] = self._admission
        self.set_conditions(timestamp, QuotaReserved=True, Evicted=False)
        return self._set_dispatch_status("Pending", nominatedClusterNames=WORKERS, clusterName=None)

    def assign_worker(self, timestamp, worker):
        """Return the objects of the running copy."""
        self._admitted_at = timestamp
        self.set_conditions(timestamp, Admitted=True, PodsReady=True)
        self.job["spec"]["suspend"], self.job["status"] = False, {"active": 1, "ready": 1}
        self._set_dispatch_status("Ready", nominatedClusterNames=None, clusterName=worker)
        return [
            *self.copy.admit(timestamp),
            build_pod("train-x", self.copy.job, {"nodeName": "a"}, {"phase": "Running"}),
        ]


class Federation:
    """A manager's mirror and diagnosis, the publishers of its workers, and the notification step, on one clock."""

    def __init__(self, settings, clock, webhook):
        clock.move_to(START, tick=False)
        settings.KUEUEUI_LINK_URL, settings.KUEUEUI_WORKERS = "https://why.example.org", dict.fromkeys(WORKERS, "")
        self.clock, self.webhook = clock, webhook
        self.notifications = NotifyEnvironment(settings, clock, webhook)
        self.manager = MirroredCluster(clock, *build_manager(*WORKERS))
        self.client = create_operator_client()
        self._publishers, self._uids = {}, {}

    def set_worker(self, name, *objects):
        """Make `objects` and the base objects all that the worker has."""
        records = build_records(*objects)
        uids = {record.uid for record in records}
        changes = Changes(time.time(), Coverage(), records, list(self._uids.get(name, uids) - uids))
        self._publishers.setdefault(name, WorkerPublisher(name, lambda: None)).apply_changes(changes, 0, "", True)
        self._uids[name] = uids

    def apply_changes(self, seconds, *objects, notifies=True, **workers):
        """Apply changes at START + `seconds`. Return the titles of the notifications of the next 12 seconds."""
        self.run_steps(START + seconds - 1)
        self.clock.move_to(START + seconds, tick=False)
        for name, worker_objects in workers.items():
            self.set_worker(name, *worker_objects)
        self.manager.put_objects(objects)
        self.run_steps(START + seconds)
        titles = self.notifications.advance_clock(12) if notifies and self.notifications.sender else []
        return [title.partition(":")[0] for title in titles]

    def run_steps(self, now):
        self.clock.move_to(now, tick=False)
        for publisher in self._publishers.values():
            publisher.apply_changes(Changes(now), 0, "", is_heartbeat=True)
        self.manager.diagnose(now)

    def restart(self):
        """The workers' steps publish nothing until `set_worker`."""
        self.manager.restart()
        self._publishers.clear()
        self._uids.clear()

    def list_transitions(self):
        entries = Job.objects.get(name="train").timeline.order_by("at", "id")
        return [(entry.at - START, entry.state or entry.type, entry.code) for entry in entries]


@pytest.fixture
def federation(db, settings, time_machine):
    with WebhookReceiver() as webhook:
        yield Federation(settings, time_machine, webhook)


def test_job_has_one_timeline_one_admission_and_one_notification_for_each_event(federation):
    job, copy = DispatchedJob(START + 100), build_copy(cpu=4)
    federation.apply_changes(1, east=[STOPPED], west=[STOPPED])
    federation.notifications.start(ALL_EVENTS)

    titles = federation.apply_changes(100, *job.reserve_quota(START + 100), east=[STOPPED, copy], west=[STOPPED, copy])
    assert titles == ["Job team/train is blocked"]
    cause, _, alternatives, _ = federation.webhook.messages[0]["message"].splitlines()
    assert cause.startswith('On the worker "east": ')
    assert alternatives == 'It is also blocked on the worker "west". A fix on any one worker is enough.'
    reconcile_events(lambda: None, None)
    assert WarningEvent.objects.count() == 1

    assert federation.apply_changes(460, west=[HOLDER, copy]) == []
    reconcile_events(lambda: None, None)
    assert not WarningEvent.objects.exists()

    running_copy = job.assign_worker(START + 1000, "west")
    assert federation.apply_changes(1000, *job, east=[STOPPED], west=running_copy) == ["Job team/train has started"]
    assert "Queue: batch. Worker: west." in federation.webhook.messages[-1]["message"]
    assert federation.apply_changes(1880, west=job.copy.finish(START + 1880)) == []
    assert federation.apply_changes(1900, *job.finish(START + 1900), west=[]) == ["Job team/train has finished"]

    assert federation.list_transitions() == [
        (100, "blocked", "cluster-queue-stopped"),
        (460, "waiting", "quota-in-use"),
        (1000, "running", ""),
        (1900, "finished", ""),
    ]
    assert list_admissions() == [(100, 1900, "succeeded")]
    assert federation.client.get(JOB_URL).json()["cluster"] == "west"
    [usage] = federation.client.get("/api/v1/usage").json()["results"]
    assert (usage["jobs"], usage["hours"], usage["median_wait_seconds"]) == (1, 2, pytest.approx(900, rel=0.01))
    assert usage["wait_hours_by_cause"] == {"cluster-queue-stopped": 0.1, "quota-in-use": 0.15}
    assert "private-job" not in str(federation.webhook.messages)


def test_job_that_is_preempted_on_one_worker_and_runs_on_another_counts_once(federation):
    job = DispatchedJob(START + 100).reserve_quota(START + 100)
    federation.apply_changes(1, east=[], west=[])
    federation.notifications.start(ALL_EVENTS)
    running_copy = job.assign_worker(START + 100, "west")
    assert federation.apply_changes(100, *job, west=running_copy) == ["Job team/train has started"]

    job.copy.evict(START + 1000, preemptor=JobObjects("private-job", START))
    federation.apply_changes(1000, west=running_copy, notifies=False)
    job.set_conditions(START + 1002, "AdmissionCheck", Evicted=True)
    federation.apply_changes(1002, *job, notifies=False)
    assert federation.apply_changes(1004, *job.release(START + 1004), west=[]) == ["Job team/train was preempted"]

    job.copy = DispatchedJob(START + 1100).copy
    running_copy = job.reserve_quota(START + 1100).assign_worker(START + 1100, "east")
    assert federation.apply_changes(1100, *job, east=running_copy) == ["Job team/train has started"]
    assert (1000, "preemption", "Preempted") in federation.list_transitions()
    assert list_admissions() == [(100, 1004, "evicted"), (1100, None, "")]
    [usage] = federation.client.get("/api/v1/usage").json()["results"]
    assert (usage["jobs"], usage["evicted_hours"]) == (1, pytest.approx(4 * 904 / 3600, abs=0.01))
    assert "private-job" not in federation.client.get(f"{JOB_URL}/timeline").text


def test_blocker_that_outlasts_the_reservation_ends_when_it_is_fixed(federation):
    job, copy = DispatchedJob(START + 10), build_copy(cpu=4)
    federation.apply_changes(10, *job, east=[STOPPED], west=[STOPPED])
    federation.apply_changes(50, *job.reserve_quota(START + 50), east=[STOPPED, copy], west=[STOPPED, copy])
    federation.apply_changes(900, west=[HOLDER, copy])
    assert federation.list_transitions() == [(10, "blocked", "cluster-queue-stopped"), (900, "waiting", "quota-in-use")]


def test_lost_worker_blocks_the_evicted_job_until_it_returns(federation):
    job = DispatchedJob(START + 10).reserve_quota(START + 10)
    job.assign_worker(START + 10, "west")
    federation.apply_changes(10, *job)
    federation.apply_changes(100, *build_manager("east", disconnected=["west"]))
    job.set_conditions(START + 1000, "AdmissionCheck", "Admitting remote lost", Evicted=True)
    federation.apply_changes(1000, *job)
    federation.apply_changes(5000, *build_manager(*WORKERS))
    assert federation.list_transitions() == [
        (10, "running", ""),
        (100, "blocked", "worker-unreachable"),
        (1000, "eviction", "AdmissionCheck"),
        (5000, "waiting", "unknown"),
    ]


@pytest.mark.parametrize(
    ("outcome", "unknown_at"), [("listed", None), ("unreachable", 130), ("silent", 100 + RESTART_GRACE_SECONDS)]
)
def test_restart_keeps_the_verdicts_while_the_workers_are_listed_again(federation, outcome, unknown_at):
    job, blocked = DispatchedJob(START + 10).reserve_quota(START + 10), [STOPPED, build_copy(cpu=4)]
    federation.apply_changes(10, *job, east=blocked, west=blocked)
    federation.restart()
    federation.manager.diagnose(START + 100)
    federation.clock.move_to(START + 130, tick=False)
    federation.set_worker("east", *blocked)
    if outcome == "listed":
        federation.set_worker("west", *blocked)
    elif outcome == "unreachable":
        report_problem("west", "connection refused", lambda: None)
    federation.manager.diagnose(START + 130)
    federation.run_steps(START + 100 + RESTART_GRACE_SECONDS)
    expected = [(10, "blocked", "cluster-queue-stopped")] + ([(unknown_at, "waiting", "unknown")] if unknown_at else [])
    assert federation.list_transitions() == expected


def test_records_from_before_a_long_downtime_are_not_used(federation):
    job, blocked = DispatchedJob(START + 10).reserve_quota(START + 10), [STOPPED, build_copy(cpu=4)]
    federation.apply_changes(10, *job, east=blocked, west=blocked)
    federation.restart()
    federation.manager.diagnose(START + 7200)
    assert federation.list_transitions()[-1] == (7200, "waiting", "unknown")


def test_first_read_of_the_workers_sends_nothing_about_old_jobs(federation):
    job, blocked = DispatchedJob(START).reserve_quota(START), [STOPPED, build_copy(cpu=4)]
    federation.apply_changes(100, *job)
    federation.notifications.start(ALL_EVENTS)
    assert federation.apply_changes(160, east=blocked, west=blocked) == []
    assert federation.apply_changes(180) == []
    assert Job.objects.get().state == "blocked"


def test_worker_that_is_never_read_delays_notifications_only_until_a_timeout(federation):
    federation.notifications.start(ALL_EVENTS)
    assert federation.apply_changes(20, *JobObjects("train", START + 20)) == []
    assert federation.apply_changes(WORKER_TIMEOUT_SECONDS + 1) == ["Job team/train is blocked"]


def test_warning_event_of_a_copy_without_a_job_is_on_its_workload():
    [diagnosis] = build_engine(build_copy(queue="absent"), build_local_queue()).diagnoses.values()
    [event] = build_events(diagnosis)
    involved = event["involvedObject"]
    assert (involved["kind"], involved["name"], involved["uid"]) == ("Workload", WORKLOAD_NAME, diagnosis.workload_uid)


def test_stopped_kueue_is_published_before_the_next_heartbeat(db):
    lease_spec = {"renewTime": to_datetime(START).isoformat(), "leaseDurationSeconds": 15}
    records = build_records(build_object("Lease", "c1f6bfd2.kueue.x-k8s.io", "kueue-system", spec=lease_spec))
    publisher = WorkerPublisher("east", lambda: None)
    for now, expected_down_since in (START, None), (START + 600, START):
        publisher.apply_changes(Changes(now, Coverage(), records), 0, "", is_heartbeat=False)
        assert find_record("WorkerStatus", "", "east").kueue_down_since == expected_down_since
