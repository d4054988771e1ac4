"""The loop of a worker's step."""

import logging
import time
from contextlib import suppress

from kueueui.bulk_insert import tune_connection_for_writes
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.worker_client import get_worker_client
from kueueui.mirror.lease import LeaseHandle
from kueueui.mirror.schema_version import get_schema_version
from kueueui.mirror.status import HEARTBEAT_SECONDS, Status, read_mirror_state
from kueueui.records.snapshot import Changes
from kueueui.sync.mirror.batch_writer import BATCH_DELAY_SECONDS
from kueueui.sync.workers.mirror import WorkerMirror
from kueueui.sync.workers.publisher import MirrorResetError, WorkerPublisher, report_problem

logger = logging.getLogger(__name__)

IDLE_WAIT_SECONDS = 0.5
MIN_ESTIMATE_INTERVAL_SECONDS = 10
# Estimates delay the worker's other changes, so they get at most this fraction of the time.
ESTIMATE_DUTY_CYCLE = 0.03
_MANAGER_PROBLEM = "Its kubeconfig leads to the manager's cluster."


def run_worker_step(worker: str, kubeconfig: str, lease: LeaseHandle) -> None:
    """Follow `worker` until `lease` is inactive, or the manager's mirror is reset."""
    while read_mirror_state().schema_version != get_schema_version():  # the mirror step is about to reset it
        if not lease.sleep_while_active(IDLE_WAIT_SECONDS):
            return
    try:
        mirror = WorkerMirror(get_worker_client(worker, kubeconfig))
    except ClusterError as error:
        report_problem(worker, str(error), lease.verify_ownership)
        raise
    tune_connection_for_writes()
    with mirror.run_readers(), suppress(MirrorResetError):
        _WorkerLoop(worker, mirror, lease).run()


class _WorkerLoop:
    def __init__(self, worker: str, mirror: WorkerMirror, lease: LeaseHandle) -> None:
        self._worker, self._mirror, self._lease = worker, mirror, lease
        self._publisher = WorkerPublisher(worker, lease.verify_ownership)
        self._heartbeat_due_at = self._estimates_due_at = 0.0
        self._problem = self._manager_uid = ""

    def run(self) -> None:
        while self._lease.active:
            if self._mirror.session.updates_available.wait(IDLE_WAIT_SECONDS):
                self._lease.sleep_while_active(BATCH_DELAY_SECONDS)
            self._mirror.drain_readers()
            self._publish_changes(self._mirror.build_status())

    def _publish_changes(self, status: Status) -> None:
        mirror = self._mirror
        if is_heartbeat := time.monotonic() >= self._heartbeat_due_at:
            self._heartbeat_due_at = time.monotonic() + HEARTBEAT_SECONDS
            self._manager_uid = read_mirror_state().cluster_uid
        problem = self._find_problem(status)
        if has_new_problem := problem != self._problem:
            self._problem = problem
            logger.warning(
                'The worker "%s" %s', self._worker, f"has a problem. {problem}" if problem else "is readable."
            )
        if problem == _MANAGER_PROBLEM or not status.can_diagnose:
            if has_new_problem:
                report_problem(self._worker, problem, self._lease.verify_ownership)
            return
        changes = Changes(status.now, status.coverage, *mirror.pop_changes(), mirror.lease_checked_at)
        self._publisher.apply_changes(changes, status.age or 0, problem, is_heartbeat or has_new_problem)
        if (started_at := time.monotonic()) >= self._estimates_due_at:
            self._publisher.progress.publish_estimates(list(mirror.deleted_records))
            interval = max(MIN_ESTIMATE_INTERVAL_SECONDS, (time.monotonic() - started_at) / ESTIMATE_DUTY_CYCLE)
            self._estimates_due_at = started_at + interval

    def _find_problem(self, status: Status) -> str:
        if self._manager_uid and self._manager_uid == self._mirror.session.cluster_uid:
            return _MANAGER_PROBLEM
        failing = (watch for watch in status.kinds if watch.state in ("failing", "forbidden") and not watch.optional)
        return next((watch.problem for watch in failing), "")
