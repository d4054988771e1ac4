"""The rules that Kueue's CRDs and webhooks apply to queues, cohorts, flavors and topologies."""

from collections.abc import Iterator

from kueueui.cluster.validation.fields import (
    FieldPath,
    Json,
    Violation,
    get_field,
    iter_fields,
    require_one_of,
    require_unique,
)
from kueueui.cluster.validation.kubernetes_rules import OBJECT_NAME_RULE
from kueueui.cluster.validation.pod_rules import (
    QUANTITY_RULE,
    TAINT_EFFECTS,
    get_quantity,
    validate_labels,
    validate_requirements,
    validate_tolerations,
)
from kueueui.records.pods import HOSTNAME_LABEL
from kueueui.scheduler.label_matching import is_object_name

_SPEC = ("spec",)
_REFERENCES = "cohortName|cohort|parentName|parent|clusterQueue|topologyName"


def validate_queue_rules(manifest: Json) -> Iterator[Violation]:
    kind, spec = manifest["kind"], manifest.get("spec", {})
    if kind not in ("ClusterQueue", "Cohort", "LocalQueue", "ResourceFlavor", "Topology"):
        return
    for pattern in (_REFERENCES, "resourceGroups.*.flavors.*.name"):
        for path, name in iter_fields(spec, pattern, _SPEC):
            if name and not is_object_name(name):
                yield Violation(path, OBJECT_NAME_RULE)
    for path, weight in iter_fields(spec, "fairSharing.weight", _SPEC):
        if (get_quantity(weight) or 0) < 0:
            yield Violation(path, "must not be negative")
    yield from _validate_resource_groups(kind, spec)
    if kind == "ClusterQueue":
        yield from _validate_cluster_queue(spec)
    elif kind == "ResourceFlavor":
        yield from _validate_flavor(spec)
    elif kind == "Topology":
        levels = list(iter_fields(spec, "levels.*.nodeLabel", _SPEC))
        yield from require_unique(levels)
        yield from (Violation(path, "must be the last level") for path, key in levels[:-1] if key == HOSTNAME_LABEL)


def _validate_resource_groups(kind: str, spec: Json) -> Iterator[Violation]:
    has_parent = bool(get_field(spec, "cohortName|cohort|parentName|parent"))
    yield from require_unique(iter_fields(spec, "resourceGroups.*.coveredResources.*", _SPEC))
    yield from require_unique(iter_fields(spec, "resourceGroups.*.flavors.*.name", _SPEC))
    for group_path, group in iter_fields(spec, "resourceGroups.*", _SPEC):
        for path, quotas in iter_fields(group, "flavors.*.resources", group_path):
            if [quota["name"] for quota in quotas] != group["coveredResources"]:
                yield Violation(path, "must list the resources of coveredResources, in the same order")
            for quota_path, quota in iter_fields(quotas, "*", path):
                yield from _validate_quota(kind, quota, quota_path, has_parent)


def _validate_quota(kind: str, quota: Json, path: FieldPath, has_parent: bool) -> Iterator[Violation]:
    for field_path, value in iter_fields(quota, "nominalQuota|borrowingLimit|lendingLimit", path):
        field, quantity = field_path[-1], get_quantity(value)
        if quantity is None:
            yield Violation(field_path, QUANTITY_RULE)
        elif quantity < 0:
            yield Violation(field_path, "must not be negative")
        elif field != "nominalQuota" and not has_parent:
            yield Violation(field_path, f"requires {'a parent' if kind == 'Cohort' else 'a cohort'}")
        elif field == "lendingLimit" and kind != "Cohort" and quantity > (get_quantity(quota["nominalQuota"]) or 0):
            yield Violation(field_path, "must not exceed nominalQuota")


def _validate_cluster_queue(spec: Json) -> Iterator[Violation]:
    yield from validate_labels(iter_fields(spec, "namespaceSelector.matchLabels.*", _SPEC))
    yield from validate_requirements(iter_fields(spec, "namespaceSelector.matchExpressions.*", _SPEC))
    for path, policy in iter_fields(spec, "preemption.borrowWithinCohort.policy", _SPEC):
        if policy != "Never" and get_field(spec, "preemption.reclaimWithinCohort", "Never") == "Never":
            yield Violation(path, "must be Never while reclaimWithinCohort is Never")
    fungibility = spec.get("flavorFungibility", {})
    policies = {fungibility.get("whenCanBorrow"), fungibility.get("whenCanPreempt", "TryNextFlavor")}
    if "preference" in fungibility and policies != {"TryNextFlavor"}:
        message = "requires whenCanBorrow and whenCanPreempt to be TryNextFlavor"
        yield Violation((*_SPEC, "flavorFungibility", "preference"), message)
    if spec.get("admissionChecks") and "admissionChecksStrategy" in spec:
        yield Violation((*_SPEC, "admissionChecks"), "cannot be combined with admissionChecksStrategy")


def _validate_flavor(spec: Json) -> Iterator[Violation]:
    yield from validate_labels(iter_fields(spec, "nodeLabels.*", _SPEC))
    yield from validate_tolerations(iter_fields(spec, "tolerations.*", _SPEC))
    yield from require_one_of(iter_fields(spec, "nodeTaints.*.effect", _SPEC), *TAINT_EFFECTS)
    taints = iter_fields(spec, "nodeTaints.*", _SPEC)
    yield from require_unique((path, (taint["key"], taint["effect"])) for path, taint in taints)
    if spec.get("topologyName") and not spec.get("nodeLabels"):
        yield Violation((*_SPEC, "topologyName"), "requires at least one entry in nodeLabels")
