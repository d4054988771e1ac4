"""The API server's rules for metadata and pod specs that a schema cannot express."""

from collections.abc import Iterable, Iterator
from fractions import Fraction

from kueueui.cluster.errors import InvalidFieldError
from kueueui.cluster.normalize.quantities import parse_quantity
from kueueui.cluster.validation.fields import (
    Field,
    FieldPath,
    Json,
    Violation,
    iter_fields,
    require_one_of,
    require_unique,
)
from kueueui.scheduler.label_matching import is_dns_label, is_label_key, is_label_value

DNS_LABEL_RULE = 'must be at most 63 lower-case letters, digits and "-", and start and end with a letter or digit'
LABEL_KEY_RULE = 'must be at most 63 letters, digits, "-", "_" and ".", after an optional DNS prefix and "/"'
QUANTITY_RULE = "must be a quantity such as 2, 500m or 4Gi"
TAINT_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_LABEL_VALUE_RULE = 'must be at most 63 letters, digits, "-", "_" and ".", and start and end with a letter or digit'
_CONTAINERS = "initContainers|containers.*"
_NODE_SELECTOR = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution"
# The pod templates of each kind whose operator creates pods from them unchanged in what the rules read.
_RAY_TEMPLATES = ("headGroupSpec.template", "workerGroupSpecs.*.template")
_TEMPLATE_PATTERNS = {
    "Pod": ("",),
    **dict.fromkeys(("Job", "Deployment", "StatefulSet"), ("spec.template",)),
    "CronJob": ("spec.jobTemplate.spec.template",),
    "JobSet": ("spec.replicatedJobs.*.template.spec.template",),
    "LeaderWorkerSet": ("spec.leaderWorkerTemplate.leaderTemplate|workerTemplate",),
    "RayCluster": tuple(f"spec.{pattern}" for pattern in _RAY_TEMPLATES),
    "RayJob": tuple(f"spec.rayClusterSpec.{pattern}" for pattern in _RAY_TEMPLATES),
    "RayService": tuple(f"spec.rayClusterConfig.{pattern}" for pattern in _RAY_TEMPLATES),
    "JAXJob": ("spec.jaxReplicaSpecs.*.template",),
    "MPIJob": ("spec.mpiReplicaSpecs.*.template",),
    "PaddleJob": ("spec.paddleReplicaSpecs.*.template",),
    "PyTorchJob": ("spec.pytorchReplicaSpecs.*.template",),
    "TFJob": ("spec.tfReplicaSpecs.*.template",),
    "XGBoostJob": ("spec.xgbReplicaSpecs.*.template",),
}


def iter_pod_templates(manifest: Json) -> Iterator[Field]:
    for pattern in _TEMPLATE_PATTERNS.get(manifest["kind"], ()):
        yield from iter_fields(manifest, pattern)


def get_quantity(value: str | float) -> Fraction | None:
    """Return None for an invalid quantity."""
    try:
        return Fraction(parse_quantity(value, ""))
    except InvalidFieldError:
        return None


def validate_labels(fields: Iterable[Field]) -> Iterator[Violation]:
    for path, value in fields:
        if not is_label_key(str(path[-1])):
            yield Violation(path, f"has an invalid key, which {LABEL_KEY_RULE}")
        elif not is_label_value(value):
            yield Violation(path, _LABEL_VALUE_RULE)


def validate_labels_and_annotations(owner: Json, path: FieldPath) -> Iterator[Violation]:
    yield from validate_labels(iter_fields(owner, "metadata.labels.*", path))
    for annotation_path, _ in iter_fields(owner, "metadata.annotations.*", path):
        if not is_label_key(str(annotation_path[-1]).lower()):
            yield Violation(annotation_path, f"has an invalid key, which {LABEL_KEY_RULE}")


def validate_tolerations(fields: Iterable[Field]) -> Iterator[Violation]:
    for path, toleration in fields:
        operator = toleration.get("operator")
        yield from require_one_of(iter_fields(toleration, "operator", path), "Equal", "Exists", "Gt", "Lt")
        yield from require_one_of(iter_fields(toleration, "effect", path), *TAINT_EFFECTS)
        if operator == "Exists" and toleration.get("value"):
            yield Violation((*path, "value"), "must be empty when the operator is Exists")
        if operator != "Exists" and not toleration.get("key"):
            yield Violation((*path, "operator"), "must be Exists when the key is empty")
        if "tolerationSeconds" in toleration and toleration.get("effect") != "NoExecute":
            yield Violation((*path, "effect"), "must be NoExecute when tolerationSeconds is set")


def validate_requirements(fields: Iterable[Field], *extra_operators: str) -> Iterator[Violation]:
    """Validate the matchExpressions of a label selector or node selector."""
    for path, requirement in fields:
        operators = ("In", "NotIn", "Exists", "DoesNotExist", *extra_operators)
        yield from require_one_of(iter_fields(requirement, "operator", path), *operators)
        needs_values = requirement["operator"] not in ("Exists", "DoesNotExist")
        if requirement["operator"] in operators and needs_values != bool(requirement.get("values")):
            rule = "must not be empty" if needs_values else "must be empty"
            yield Violation((*path, "values"), f"{rule} for this operator")


def validate_pod_spec(spec: Json, path: FieldPath) -> Iterator[Violation]:
    if not spec.get("containers"):
        yield Violation((*path, "containers"), "must have at least one container")
    for pattern in (f"{_CONTAINERS}.name", "volumes.*.name"):
        names = list(iter_fields(spec, pattern, path))
        yield from (Violation(name_path, DNS_LABEL_RULE) for name_path, name in names if not is_dns_label(name))
        yield from require_unique(names)
    for container_path, container in iter_fields(spec, _CONTAINERS, path):
        yield from _validate_container(container, container_path)
    yield from validate_labels(iter_fields(spec, "nodeSelector.*", path))
    yield from validate_tolerations(iter_fields(spec, "tolerations.*", path))
    for terms_path, terms in iter_fields(spec, f"{_NODE_SELECTOR}.nodeSelectorTerms", path):
        if not terms:
            yield Violation(terms_path, "must not be empty")
        yield from validate_requirements(iter_fields(terms, "*.matchExpressions.*", terms_path), "Gt", "Lt")


def validate_volume_mounts(spec: Json, path: FieldPath, claim_names: Iterable[str]) -> Iterator[Violation]:
    volume_names = {*claim_names, *(name for _, name in iter_fields(spec, "volumes.*.name"))}
    for name_path, name in iter_fields(spec, f"{_CONTAINERS}.volumeMounts.*.name", path):
        if name not in volume_names:
            yield Violation(name_path, "must be the name of one of the pod's volumes")


def _validate_container(container: Json, path: FieldPath) -> Iterator[Violation]:
    if not container.get("image"):
        yield Violation((*path, "image"), "is required")
    yield from require_one_of(iter_fields(container, "imagePullPolicy", path), "Always", "IfNotPresent", "Never")
    for variable_path, variable in iter_fields(container, "env.*", path):
        if variable.get("value") and "valueFrom" in variable:
            yield Violation(variable_path, "must not have both value and valueFrom")
    for port_path, port in iter_fields(container, "ports.*", path):
        if not 1 <= port["containerPort"] <= 65535:
            yield Violation((*port_path, "containerPort"), "must be from 1 to 65535")
        if (name := port.get("name")) and not (is_dns_label(name) and len(name) <= 15):
            yield Violation((*port_path, "name"), 'must be at most 15 lower-case letters, digits and "-"')
        yield from require_one_of(iter_fields(port, "protocol", port_path), "TCP", "UDP", "SCTP")
    yield from _validate_resources(container.get("resources", {}), (*path, "resources"))


def _validate_resources(resources: Json, path: FieldPath) -> Iterator[Violation]:
    limits = resources.get("limits", {})
    for quantity_path, value in iter_fields(resources, "requests|limits.*", path):
        name, quantity = str(quantity_path[-1]), get_quantity(value)
        is_extended = "/" in name and "kubernetes.io/" not in name
        is_huge_pages = name.startswith("hugepages-")
        if "/" not in name and not is_huge_pages and name not in ("cpu", "memory", "ephemeral-storage"):
            rule = "must be cpu, memory, ephemeral-storage, hugepages-SIZE or a prefixed name such as nvidia.com/gpu"
            yield Violation(quantity_path, f"is not a container resource: the name {rule}")
        elif quantity is None:
            yield Violation(quantity_path, QUANTITY_RULE)
        elif quantity < 0:
            yield Violation(quantity_path, "must not be negative")
        elif is_extended and quantity.denominator != 1:
            yield Violation(quantity_path, "must be an integer")
        elif (is_extended or is_huge_pages) and (name not in limits or get_quantity(limits[name]) != quantity):
            yield Violation(quantity_path, "needs an equal limit, because this resource cannot be overcommitted")
