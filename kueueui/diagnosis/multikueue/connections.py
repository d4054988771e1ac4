"""The workers of a MultiKueue AdmissionCheck, and the manager's connection to each."""

import re

from kueueui.diagnosis.cause_factories import build_cause, build_ref
from kueueui.diagnosis.render.kubectl import build_kubectl_command
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.formatting import join_sentences
from kueueui.records.jobs import Workload
from kueueui.records.multikueue import MULTIKUEUE_CONTROLLER, MultiKueueCluster, MultiKueueConfig
from kueueui.records.queues import AdmissionCheck, ClusterQueue, Cohort
from kueueui.records.verdict import Cause, Remedy
from kueueui.scheduler.resource_node import get_cohort_path

_UNUSABLE_CLUSTERS = re.compile(r"(Missing|Inactive) clusters: \[([^]]*)]")


def _find_multikueue_check(store: ObjectStore, *check_names: str) -> AdmissionCheck | None:
    checks = (store.get_object(AdmissionCheck, name) for name in check_names)
    return next((check for check in checks if check and check.controller == MULTIKUEUE_CONTROLLER), None)


def find_queue_check(store: ObjectStore, queue: ClusterQueue) -> AdmissionCheck | None:
    """Return the MultiKueue check of `queue`. If it has one, its jobs never use this cluster's nodes."""
    return _find_multikueue_check(store, *(rule.name for rule in queue.checks))


def list_local_quota_owners(store: ObjectStore) -> list[ClusterQueue | Cohort]:
    """Return the ClusterQueues and Cohorts whose quota stands for this cluster's nodes, and not for workers'."""
    queues, cohorts = store.list_objects(ClusterQueue), {item.name: item for item in store.list_objects(Cohort)}
    local_queues = [queue for queue in queues if not find_queue_check(store, queue)]

    def list_ancestors(members: list[ClusterQueue]) -> set[str]:
        return {name for queue in members if queue.cohort for name in get_cohort_path(queue.cohort, cohorts)[0]}

    remote_cohorts = list_ancestors(queues) - list_ancestors(local_queues)
    return [*local_queues, *(cohort for name, cohort in cohorts.items() if name not in remote_cohorts)]


def find_workload_check(store: ObjectStore, workload: Workload) -> AdmissionCheck | None:
    if workload.admission and not workload.checks and workload.get_transition_time("Admitted") is None:
        # Kueue can reserve quota before it has added the queue's checks to the status.
        queue = store.get_object(ClusterQueue, workload.admission.cluster_queue)
        return find_queue_check(store, queue) if queue else None
    return _find_multikueue_check(store, *(state.name for state in workload.checks))


def is_multikueue_workload(store: ObjectStore, workload: Workload) -> bool:
    """The status can show that MultiKueue handles `workload` even if AdmissionChecks are unread."""
    return bool(workload.worker_cluster or workload.nominated_clusters or find_workload_check(store, workload))


def _parse_unusable_workers(check: AdmissionCheck) -> dict[str, str]:
    """Return "Missing" or "Inactive" by worker name, from the Active condition of `check`."""
    matches = _UNUSABLE_CLUSTERS.findall(check.active.message if check.active else "")
    return {name: state for state, names in matches for name in names.split()}


def list_workers(store: ObjectStore, check: AdmissionCheck) -> tuple[str, ...] | None:
    """Return the workers of `check` in their configured order, or None if they are not known."""
    if config := store.get_object(MultiKueueConfig, check.parameters_name):
        return tuple(dict.fromkeys(config.clusters))
    if check.active and check.active.reason == "NoUsableClusters":
        return tuple(_parse_unusable_workers(check)) or None
    return None


@memoize_rule
def check_connection(store: ObjectStore, check_name: str, worker: str) -> Cause | None:
    """Return a cause if the manager's Kueue cannot use `worker`.

    Without a MultiKueueCluster record, the check's status decides, so an unread kind is never taken as absent.
    """
    cluster = store.get_object(MultiKueueCluster, worker)
    check = store.get_object(AdmissionCheck, check_name)
    reported_state = _parse_unusable_workers(check).get(worker) if check and not cluster else None
    # A worker that exists only in a file has neither a status nor a creation time, and is assumed to connect.
    is_inactive = cluster and (not cluster.active.status if cluster.active else cluster.created_at)
    if not (reported_state or is_inactive):
        return None
    headline = f'the manager cannot reach the worker cluster "{worker}"'
    remedies = [Remedy("See why the connection fails.", build_kubectl_command("describe", "multikueuecluster", worker))]
    if reported_state == "Missing":
        headline = f'the worker cluster "{worker}" is not defined'
        detail = f'The MultiKueueConfig lists it, but there is no MultiKueueCluster "{worker}".'
        remedies = [Remedy(f'Create the MultiKueueCluster "{worker}", or remove it from the MultiKueueConfig.')]
    elif cluster and (active := cluster.active):
        detail = f"Kueue says ({active.reason}): {active.message.rstrip('.')}."
        remedies.insert(0, _build_connection_remedy(store, cluster, active.message))
    else:
        detail = "Kueue has not reported on it." if cluster else "Kueue reports it as inactive."
    return build_cause(
        "worker-unreachable",
        "admin",
        headline,
        join_sentences(f'MultiKueue cannot use the worker cluster "{worker}".', detail),
        [build_ref("MultiKueueCluster", worker)],
        remedies,
        cluster=worker,
    )


def _build_connection_remedy(store: ObjectStore, cluster: MultiKueueCluster, error: str) -> Remedy:
    secret, namespace = cluster.kubeconfig_secret, store.config.namespace
    if not secret:
        return Remedy(
            "Check that the worker's API server is up, and the address and credentials that Kueue has for it."
        )
    if f'"{secret}" not found' in error:
        return Remedy(f'Create the Secret "{secret}" in "{namespace}", with the worker\'s kubeconfig as "kubeconfig".')
    return Remedy(
        f'Check that the worker\'s API server is up, and the kubeconfig in the Secret "{namespace}/{secret}".'
    )


def list_connection_causes(store: ObjectStore, check: AdmissionCheck) -> list[Cause]:
    """Return a cause for each worker of `check` that the manager cannot use."""
    if check.controller != MULTIKUEUE_CONTROLLER:
        return []
    workers = list_workers(store, check) or _parse_unusable_workers(check)
    return [cause for worker in workers if (cause := check_connection(store, check.name, worker))]
