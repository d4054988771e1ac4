"""Builds the versions of a job's objects as Kueue writes them, and feeds them through the mirror on a set clock."""

import re
from datetime import UTC, datetime

from kueueui.mirror import store
from kueueui.mirror.status import build_status
from kueueui.mirror.watch_state import WatchState, encode_watch_states
from kueueui.sync.diagnose import VerdictSynchronizer
from tests import builders

START = builders.NOW - builders.NOW % 86400 + 3600  # 01:00 UTC


def format_time(timestamp):
    return f"{datetime.fromtimestamp(timestamp, UTC):%FT%TZ}"


def parse_stages(page):
    """Return the status of each stage in the HTML of a job's page."""
    return re.findall(r'<li class="(passed|current|failed|stopped|upcoming)"', page)


class JobObjects:
    """A Job and its Workload. Each method changes them at a time, and returns the changed objects."""

    def __init__(self, name, created_at, cpu=4, count=1, queue="pool", uid="", **options):
        pod_set = builders.build_pod_set(count, cpu=cpu)
        namespace = options.get("namespace", "team")
        self.job = builders.build_job(name, pod_set, **options)
        self.job["metadata"]["uid"] += uid
        self.workload = builders.build_workload(f"job-{name}{uid}", pod_set, namespace=namespace, owner=self.job)
        for item in (self.job, self.workload):
            item["metadata"]["creationTimestamp"] = format_time(created_at)
        assignment = {"name": "main", "count": count, "flavors": {"cpu": "standard"}}
        self._admission = {
            "clusterQueue": queue,
            "podSetAssignments": [assignment | {"resourceUsage": {"cpu": str(cpu * count)}}],
        }
        self._conditions = {}
        self._admitted_at = 0

    def __iter__(self):
        return iter((self.job, self.workload))

    def set_conditions(self, timestamp, reason="Test", message="", **statuses):
        for name, status in statuses.items():
            condition = builders.build_condition(name, status, reason, message)
            self._conditions[name] = condition | {"lastTransitionTime": format_time(timestamp)}
        self.workload["status"]["conditions"] = list(self._conditions.values())

    def admit(self, timestamp):
        self._admitted_at = timestamp
        self.workload["status"]["admission"] = self._admission
        self.set_conditions(timestamp, QuotaReserved=True, Admitted=True, PodsReady=True)
        if "Evicted" in self._conditions:
            self.set_conditions(timestamp, Evicted=False)
        self.job["spec"]["suspend"] = False
        self.job["status"] = {"startTime": format_time(timestamp), "active": 1, "ready": 1}
        return self

    def evict(self, timestamp, preemptor=None):
        uid = preemptor.workload["metadata"]["uid"] if preemptor else ""
        message = f"Preempted to accommodate a workload (UID: {uid}, JobUID: UNKNOWN) due to prioritization"
        self.set_conditions(timestamp, *(("Preempted", message) if preemptor else ("PodsReadyTimeout",)), Evicted=True)
        return self

    def release(self, timestamp):
        status = self.workload["status"]
        status["admission"] = None
        run_seconds = int(timestamp - self._admitted_at)
        status["accumulatedPastExecutionTimeSeconds"] = (
            status.get("accumulatedPastExecutionTimeSeconds", 0) + run_seconds
        )
        self.set_conditions(timestamp, "Pending", QuotaReserved=False, Admitted=False, PodsReady=False)
        self.job["spec"]["suspend"], self.job["status"] = True, {}
        return self

    def finish_workload(self, timestamp, reason):
        self.set_conditions(timestamp, reason, Finished=True)
        return [self.workload]

    def finish_job(self, timestamp, has_succeeded=True):
        types = ("SuccessCriteriaMet", "Complete") if has_succeeded else ("FailureTarget", "Failed")
        conditions = [builders.build_condition(name) | {"lastTransitionTime": format_time(timestamp)} for name in types]
        self.job["status"] |= {"active": 0, "ready": 0, "conditions": conditions}
        if has_succeeded:
            self.job["status"] |= {"succeeded": 1, "completionTime": format_time(timestamp)}
        return [self.job]

    def finish(self, timestamp, has_succeeded=True):
        self.finish_job(timestamp, has_succeeded)
        self.finish_workload(timestamp, "Succeeded" if has_succeeded else "Failed")
        return self


class MirroredCluster:
    """The mirror and the diagnose step in the test database. It starts with the base records and `objects`."""

    def __init__(self, time_machine, *objects):
        self._time_machine = time_machine
        self._listed_at = START
        store.put_records(builders.build_records(*objects))
        self.restart()
        self.diagnose(START)

    def restart(self, relisted_at=None):
        self._synchronizer = VerdictSynchronizer(lambda: None)
        self._listed_at = relisted_at or self._listed_at

    def put_objects(self, objects):
        store.put_records(builders.build_records(*objects, base=False))
        return self

    def delete(self, objects, is_pruned=False):
        with store.open_batch() as batch:
            batch.delete_records([item["metadata"]["uid"] for item in objects], is_pruned)
        return self

    def diagnose(self, now):
        self._time_machine.move_to(now, tick=False)
        with store.open_batch() as batch:
            state = batch.mirror_state
            state.watch_states = encode_watch_states(
                [WatchState("Workload", state="current", listed_at=self._listed_at, gap_ended_at=self._listed_at)]
            )
            state.heartbeat_at = now
        self._synchronizer.apply_mirror_changes(state, build_status(state))
        with store.open_batch() as batch:
            batch.mirror_state.diagnosed_at = now

    def apply_changes(self, now, objects=(), deleted=()):
        """Apply changes at `now`, as a dashboard that has been running without interruption sees them."""
        self.diagnose(now - 1)
        self.put_objects(objects).delete(deleted).diagnose(now)
