"""Checks a manifest against the mirror, within what a user may see."""

from collections.abc import Sequence
from functools import partial

from kueueui.cluster.files import MAX_MANIFEST_BYTES, InputError, Manifests, read_manifests
from kueueui.mirror.queries import load_records
from kueueui.records.base import Record
from kueueui.records.check_result import CheckResult
from kueueui.records.queues import ClusterQueue, Cohort, LocalQueue
from kueueui.scheduler.resource_node import get_cohort_path
from kueueui.simulation.check.runner import add_input_results, run_sandbox_check
from kueueui.simulation.check.sandbox import Sandbox
from kueueui.simulation.check.validation import InvalidCheck, validate_manifests
from kueueui.verdicts.queries.queues import list_reachable_queues
from kueueui.verdicts.sandbox import SandboxRequest, build_estimator
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.simulation_limits import acquire_simulation_slot
from kueueui.verdicts.simulation_pool import run_simulation

__all__ = ["MAX_MANIFEST_BYTES", "InputError", "OutOfScope", "check_manifest", "read_valid_manifests"]

_SOURCE_NAME = "the manifest"


class OutOfScope(Exception):
    """The manifest refers to a namespace, queue or cohort outside the user's scope, whether or not that exists."""


def read_valid_manifests(data: bytes, namespace: str) -> Manifests:
    """Raises InputError unless `data` can be simulated. `namespace` is the default for objects without one."""
    manifests = read_manifests(data, _SOURCE_NAME, namespace)
    if any("\0" in record.namespace + record.name for record in manifests.records):  # PostgreSQL rejects NUL in text
        raise InputError(_SOURCE_NAME, "metadata.name or metadata.namespace contains a NUL character")
    try:
        validate_manifests(manifests.records)
    except InvalidCheck as error:
        raise InputError(_SOURCE_NAME, str(error)) from None
    return manifests


def check_manifest(data: bytes, scope: Scope, namespace: str = "default") -> CheckResult:
    """Predict the result of applying the manifest `data`. `namespace` is the default for objects without one.

    Raises InputError for an invalid manifest, OutOfScope if it refers to anything outside `scope`, and
    SimulationRefused beyond the limits on simulations.
    """
    with acquire_simulation_slot(scope) as deadline:
        records, skipped, _, rejected = read_valid_manifests(data, namespace)
        if not scope.is_cluster_wide:
            _authorize_manifests(records, scope)
        result = run_simulation(partial(_check_records, records, scope), SandboxRequest(records), deadline)
    return add_input_results(result, skipped, rejected)


def _check_records(records: Sequence[Record], scope: Scope, sandbox: Sandbox) -> CheckResult:
    estimator = build_estimator(sandbox)
    return run_sandbox_check(sandbox, records, scope.can_see, estimator.attach_estimate_and_alternatives)


def _authorize_manifests(records: Sequence[Record], scope: Scope) -> None:
    """A job in a ClusterQueue reveals its quota, so `records` may not route to a queue or cohort outside `scope`."""
    namespaces = {record.name if record.kind == "Namespace" else record.namespace for record in records} - {""}
    if forbidden := sorted(name for name in namespaces if not scope.can_see(name)):
        raise OutOfScope(
            f'You may not list Workloads in the namespace "{forbidden[0]}", so nothing can be checked there.'
        )
    queue_names = list_reachable_queues(scope) or set()
    existing = load_records(kinds=["ClusterQueue", "Cohort"])
    cohorts = {record.name: record for record in existing if isinstance(record, Cohort)}
    allowed = {("ClusterQueue", name) for name in queue_names} | {("Cohort", "")}
    for queue in existing:
        if isinstance(queue, ClusterQueue) and queue.name in queue_names:
            allowed.update(("Cohort", name) for name in (queue.cohort, *get_cohort_path(queue.cohort, cohorts)[0]))
    for record in records:
        for kind, name in _list_quota_references(record):
            if (kind, name) not in allowed:
                raise OutOfScope(
                    f'None of your LocalQueues leads to a {kind} "{name}", '
                    f"so only an admin can check this {record.kind}."
                )


def _list_quota_references(record: Record) -> list[tuple[str, str]]:
    match record:
        case LocalQueue() if not record.terminating:
            return [("ClusterQueue", record.cluster_queue)]
        case ClusterQueue():
            return [("ClusterQueue", record.name), ("Cohort", record.cohort)]
        case Cohort():
            return [("Cohort", record.name), ("Cohort", record.parent)]
    return []
