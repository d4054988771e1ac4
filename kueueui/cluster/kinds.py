"""The table of mirrored kinds: Kueue's own, the cluster configuration that it reads, and the job kinds."""

import os
from functools import cache
from typing import Annotated

import msgspec

from kueueui.records.base import FrozenStruct
from kueueui.records.jobs import QueuedUnit

# Lazy, because the integrations import this module.
lazy from kueueui.cluster.integrations.registry import INTEGRATIONS

KUEUE_GROUP = "kueue.x-k8s.io"
JOB_KINDS_SETTING = "KUEUEUI_JOB_KINDS"

# For example "spec.roles[].template", where [] selects every item of a list.
_FieldPath = Annotated[str, msgspec.Meta(pattern=r"^spec(\.[A-Za-z][A-Za-z0-9]*(\[\])?)*\.[A-Za-z][A-Za-z0-9]*$")]


class JobKindsError(ValueError):
    """KUEUEUI_JOB_KINDS is invalid."""


class PodSetPaths(FrozenStruct, frozen=True, forbid_unknown_fields=True):
    template: _FieldPath
    count: _FieldPath | None = None
    name: str = "main"  # a literal name, or a field path for templates in a list


class CustomKindSpec(FrozenStruct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    """One entry of KUEUEUI_JOB_KINDS."""

    group: str
    kind: Annotated[str, msgspec.Meta(pattern="^[A-Z][A-Za-z0-9]*$")]
    suspend: _FieldPath
    pod_sets: tuple[PodSetPaths, ...]
    plural: str = ""


class Kind(FrozenStruct, frozen=True, cache_hash=True):
    name: str  # unique among the mirrored kinds
    group: str
    plural: str
    namespaced: bool = True
    short_names: tuple[str, ...] = ()  # as in `kubectl api-resources`
    is_optional: bool = False  # no rule takes its absence as evidence, so a role without it is not a fault
    is_job: bool = False  # users submit it: a job, a Pod or a parent

    # The remaining fields apply to job kinds only.
    framework: str = ""  # the name in Kueue's `integrations.frameworks`
    queued_unit: QueuedUnit = ""  # set for a parent
    intermediate_kind: str = ""  # the kind that a parent creates to own its pods, such as ReplicaSet
    long_running: bool = False  # runs until it is deleted
    creates_jobs: bool = False  # creates objects of other job kinds, which its own Workload covers
    sensitive_messages: bool = False  # its status and Event messages can contain the command line and its output
    custom_spec: CustomKindSpec | None = None

    @property
    def has_history(self) -> bool:
        """Whether its objects are jobs or belong to jobs, as opposed to configuration."""
        return self.is_job or self.name in ("Workload", "Pod", "Event")

    @property
    def is_parent(self) -> bool:
        """Whether Kueue queues the objects that this kind creates, instead of the object itself."""
        return bool(self.queued_unit)

    @property
    def owns_pod_groups(self) -> bool:
        return self.queued_unit in ("PodGroup", "PodGroups")

    @property
    def resource(self) -> str:
        """The group-qualified resource name that kubectl and RBAC errors use, such as "jobs.batch"."""
        return f"{self.plural}.{self.group}" if self.group else self.plural


_CONFIG_KINDS = (
    Kind("Namespace", "", "namespaces", namespaced=False),
    Kind("ConfigMap", "", "configmaps"),
    Kind("Lease", "coordination.k8s.io", "leases"),
    Kind("ClusterQueue", KUEUE_GROUP, "clusterqueues", namespaced=False),
    Kind("LocalQueue", KUEUE_GROUP, "localqueues"),
    Kind("Cohort", KUEUE_GROUP, "cohorts", namespaced=False),
    Kind("ResourceFlavor", KUEUE_GROUP, "resourceflavors", namespaced=False),
    Kind("Topology", KUEUE_GROUP, "topologies", namespaced=False),
    Kind("AdmissionCheck", KUEUE_GROUP, "admissionchecks", namespaced=False),
    Kind("MultiKueueCluster", KUEUE_GROUP, "multikueueclusters", namespaced=False, is_optional=True),
    Kind("MultiKueueConfig", KUEUE_GROUP, "multikueueconfigs", namespaced=False, is_optional=True),
    Kind("ProvisioningRequestConfig", KUEUE_GROUP, "provisioningrequestconfigs", namespaced=False),
    Kind("WorkloadPriorityClass", KUEUE_GROUP, "workloadpriorityclasses", namespaced=False),
    Kind("PriorityClass", "scheduling.k8s.io", "priorityclasses", namespaced=False),
    Kind("RuntimeClass", "node.k8s.io", "runtimeclasses", namespaced=False),
    Kind("LimitRange", "", "limitranges"),
    Kind("ResourceQuota", "", "resourcequotas"),
    Kind("Node", "", "nodes", namespaced=False),
    Kind("DeviceClass", "resource.k8s.io", "deviceclasses", namespaced=False),
    Kind("ResourceClaimTemplate", "resource.k8s.io", "resourceclaimtemplates"),
    Kind("ResourceSlice", "resource.k8s.io", "resourceslices", namespaced=False),
    Kind("PersistentVolumeClaim", "", "persistentvolumeclaims"),
    Kind("PersistentVolume", "", "persistentvolumes", namespaced=False),
    Kind("ClusterTrainingRuntime", "trainer.kubeflow.org", "clustertrainingruntimes", namespaced=False),
    Kind("TrainingRuntime", "trainer.kubeflow.org", "trainingruntimes"),
)
_WORKLOAD = Kind("Workload", KUEUE_GROUP, "workloads", short_names=("wl", "kwl"))
_EVENT = Kind("Event", "", "events")


@cache
def _load_kinds() -> dict[str, Kind]:
    """Return the built-in kinds and those of KUEUEUI_JOB_KINDS, by name."""
    job_kinds = (integration.kind for integration in INTEGRATIONS)
    kinds = {kind.name: kind for kind in (*_CONFIG_KINDS, _WORKLOAD, *job_kinds, _EVENT)}
    try:
        custom_specs = msgspec.json.decode(os.environ.get(JOB_KINDS_SETTING) or "[]", type=list[CustomKindSpec])
    except msgspec.DecodeError as error:
        raise JobKindsError(f"{JOB_KINDS_SETTING} is not a valid list of job kinds: {error}") from None
    for spec in custom_specs:
        if spec.kind in kinds:
            raise JobKindsError(f'{JOB_KINDS_SETTING}: the kind "{spec.kind}" is already defined.')
        plural = spec.plural or spec.kind.lower() + "s"
        kinds[spec.kind] = Kind(spec.kind, spec.group, plural, is_job=True, custom_spec=spec)
    return kinds


def get_all_kinds() -> tuple[Kind, ...]:
    """Return every mirrored kind, configuration kinds before job kinds. Raises JobKindsError."""
    return tuple(_load_kinds().values())


def get_kind(name: str) -> Kind:
    return _load_kinds()[name]


def find_kind(api_version: str, name: str) -> Kind | None:
    """Return the mirrored kind with this name and API group. Volcano's Job, for example, does not match batch's."""
    kind = _load_kinds().get(name)
    group = api_version.rpartition("/")[0]
    return kind if kind and (kind.group == group or (name, group) == ("Event", "events.k8s.io")) else None


def resolve_kind_name(word: str) -> Kind | None:
    """Resolve `word` as kubectl does: "job", "Jobs", "jobs.batch" or a short name."""
    name, _, group = word.lower().partition(".")
    for kind in get_all_kinds():
        if name in (kind.name.lower(), kind.plural, *kind.short_names) and group in ("", kind.group):
            return kind
    return None


@cache
def _get_sensitive_kind_names() -> frozenset[str]:
    return frozenset(integration.kind.name for integration in INTEGRATIONS if integration.kind.sensitive_messages)


def has_sensitive_messages(kind_name: str) -> bool:
    """Whether messages about objects of a kind with this name, in any API group, must be dropped."""
    return kind_name in _get_sensitive_kind_names()
