"""Lookups in the mirror and the stored verdicts that the action handlers share."""

from kueueui.diagnosis.cause_factories import get_deployment_name
from kueueui.diagnosis.state.owner_graph import get_label_or_annotation
from kueueui.mirror import status
from kueueui.mirror.index_keys import hash_index_key
from kueueui.mirror.queries import decode_records, find_record, get_live_objects
from kueueui.records.base import POD_GROUP_NAME_KEY
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.records.pods import Pod
from kueueui.scheduler.releases import get_features, get_kueue_api_version
from kueueui.verdicts.queries.filters import select_jobs
from kueueui.verdicts.queries.jobs import JobQuerySet
from kueueui.verdicts.queries.queues import list_visible_local_queues
from kueueui.verdicts.scope import ALL_NAMESPACES, Scope

_KUEUE_KINDS = ("ClusterQueue", "LocalQueue", "Workload", "WorkloadPriorityClass")


def list_pod_group_members(diagnosis: JobDiagnosis) -> list[Pod]:
    """Return the pods of the job's pod group, sorted by name. Empty if the job is not a pod group."""
    if not (group_name := diagnosis.key.partition("/")[2]):
        return []
    rows = get_live_objects().filter(kind="Pod", namespace=diagnosis.namespace, index_key=hash_index_key(group_name))
    return [
        pod
        for pod in decode_records(rows.order_by("name"))
        if isinstance(pod, Pod) and get_label_or_annotation(pod, POD_GROUP_NAME_KEY) == group_name
    ]


def find_pod_owner(diagnosis: JobDiagnosis) -> tuple[str, str]:
    """Return the kind and name of the pod's controller, or of the Deployment that controls its ReplicaSet."""
    kind, _, name = diagnosis.controller.partition("/")
    deployment = get_deployment_name(kind, name, diagnosis.labels)
    return ("Deployment", deployment) if deployment else (kind, name)


def select_jobs_with_cause(*codes: str) -> JobQuerySet:
    """Select the jobs of all tenants that have one of the cause `codes`. Without `codes`, select every job."""
    return select_jobs(ALL_NAMESPACES, {"cause": codes}).order_by("id")


def list_job_ids(jobs: JobQuerySet) -> tuple[int, ...]:
    return tuple(jobs.values_list("id", flat=True))


def get_tenant(namespace: str) -> str:
    """Return the tenant ID of `namespace`: its UID, or its name if the Namespace is not mirrored."""
    record = find_record("Namespace", "", namespace)
    return record.uid if record else namespace


def list_object_names(kind: str, namespace: str = "") -> list[str]:
    rows = get_live_objects().filter(kind=kind, namespace=namespace)
    return list(rows.order_by("name").values_list("name", flat=True))


def list_visible_cluster_queues(scope: Scope) -> list[str]:
    """Return the names of the ClusterQueues visible in `scope`. The names of others could identify their tenants."""
    referenced = {local_queue.cluster_queue for local_queue in list_visible_local_queues(scope)}
    return [name for name in list_object_names("ClusterQueue") if scope.is_cluster_wide or name in referenced]


def get_served_version(kind: str) -> str:
    """Return the apiVersion for a new object of `kind`.

    A file source has no API discovery, so the version is taken from any Kueue object in the file.
    """
    if kind == "PriorityClass":
        return "scheduling.k8s.io/v1"
    watch_states = status.get_current_status().kinds
    versions = [state.api_version for state in watch_states if state.kind == kind and state.api_version]
    if not versions:
        rows = get_live_objects().filter(kind__in=_KUEUE_KINDS)
        versions = [record.api_version for record in decode_records(rows[:1])]
    return versions[0] if versions else get_kueue_api_version(get_features())
