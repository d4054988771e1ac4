"""Converts pod templates, Pods and Nodes to records."""

from functools import lru_cache
lazy from difflib import SequenceMatcher

import msgspec

from kueueui.cluster import kinds
from kueueui.cluster.attribution import read_attribution
from kueueui.cluster.normalize.metadata import (
    RecordFields,
    add_metadata_fields,
    convert_condition,
    convert_selector,
    convert_time,
    find_true_condition,
    sort_pairs,
)
from kueueui.cluster.normalize.quantities import convert_quantities
from kueueui.cluster.schema import pods as schema
from kueueui.cluster.schema.kueue import SliceConstraint
from kueueui.records import pods
from kueueui.records.base import KUEUE_PREFIX, QUEUE_LABEL

_TERMINAL_PHASES = ("Succeeded", "Failed")
_GENERATED_LABELS = {"job-name", "controller-uid", "batch.kubernetes.io/job-name", "batch.kubernetes.io/controller-uid"}
_encode_pod_spec = msgspec.msgpack.Encoder().encode
_decode_pod_spec = msgspec.msgpack.Decoder(schema.PodSpec).decode


def convert_pod_spec(spec: schema.PodSpec) -> pods.PodSpec:
    """Return one shared object for equal specs. `spec` contains dicts, so the cache key is its encoding."""
    return _convert_encoded_pod_spec(_encode_pod_spec(spec))


@lru_cache(maxsize=8192)
def _convert_encoded_pod_spec(encoded: bytes) -> pods.PodSpec:
    spec = _decode_pod_spec(encoded)
    terms = spec.affinity.node_affinity.required_during_scheduling_ignored_during_execution.node_selector_terms
    init_containers = [
        _convert_container(container, sidecar=container.restart_policy == "Always")
        for container in spec.init_containers
    ]
    return pods.PodSpec(
        containers=tuple([_convert_container(container, sidecar=False) for container in spec.containers]),
        init_containers=tuple(init_containers),
        requests=convert_quantities(spec.resources.requests),
        limits=convert_quantities(spec.resources.limits),
        overhead=convert_quantities(spec.overhead),
        runtime_class=spec.runtime_class_name,
        priority_class=spec.priority_class_name,
        priority=spec.priority,
        node_selector=sort_pairs(spec.node_selector),
        node_affinity=tuple(map(convert_selector, terms)),
        tolerations=tuple(map(convert_toleration, spec.tolerations)),
        gates=tuple([gate.name for gate in spec.scheduling_gates]),
        restarts_always=spec.restart_policy == "Always",
        has_resource_claims=bool(spec.resource_claims),
        claim_templates=tuple(filter(None, (claim.resource_claim_template_name for claim in spec.resource_claims))),
        shared_claims=tuple(filter(None, (claim.resource_claim_name for claim in spec.resource_claims))),
        deadline_seconds=spec.active_deadline_seconds,
        volume_claims=tuple([claim.claim_name for volume in spec.volumes if (claim := volume.persistent_volume_claim)]),
    )


def _convert_container(container: schema.Container, *, sidecar: bool) -> pods.Container:
    return pods.Container(
        name=container.name,
        image=container.image,
        requests=convert_quantities(container.resources.requests),
        limits=convert_quantities(container.resources.limits),
        sidecar=sidecar,
    )


def convert_taint(taint: schema.Taint) -> pods.Taint:
    return pods.Taint(taint.key, taint.value, taint.effect)


def convert_toleration(toleration: schema.Toleration) -> pods.Toleration:
    return pods.Toleration(
        toleration.key,
        toleration.operator or "Equal",
        toleration.value,
        toleration.effect,
        toleration.toleration_seconds,
    )


def parse_integer(text: str | None) -> int | None:
    """Parse an annotation value as an integer. Return None if it is absent or invalid, since Kueue then ignores it."""
    try:
        return msgspec.convert(text, int, strict=False)
    except msgspec.ValidationError:
        return None


def _parse_topology_annotations(annotations: dict[str, str]) -> pods.TopologyRequest | None:
    def get_annotation(suffix: str) -> str:
        return annotations.get(f"{KUEUE_PREFIX}podset-{suffix}", "")

    required = get_annotation("required-topology")
    preferred = "" if required else get_annotation("preferred-topology")
    unconstrained = "" if required or preferred else get_annotation("unconstrained-topology")
    try:
        constraints_json = get_annotation("slice-required-topology-constraints")
        constraint, *inner_constraints = msgspec.json.decode(constraints_json, type=list[SliceConstraint])
    except msgspec.DecodeError, ValueError:
        slice_size = parse_integer(get_annotation("slice-size")) or 0
        constraint, inner_constraints = SliceConstraint(get_annotation("slice-required-topology"), slice_size), []
    request = pods.TopologyRequest(
        required=required,
        preferred=preferred,
        unconstrained=unconstrained.lower() in ("true", "t", "1") if unconstrained else None,
        slice_level=constraint.topology if constraint.size else "",
        slice_size=constraint.size if constraint.topology else 0,
        group=get_annotation("group-name") if required or preferred else "",
        inner_slices=tuple((layer.topology, layer.size) for layer in inner_constraints),
    )
    return None if request == pods.TopologyRequest() else request


def build_pod_set(name: str, template: schema.PodTemplate, count: int = 1, min_count: int | None = None) -> pods.PodSet:
    spec = convert_pod_spec(template.spec)
    labels, annotations = template.metadata.labels, template.metadata.annotations
    if not annotations and _GENERATED_LABELS.issuperset(labels):
        return pods.PodSet(name, spec, count, min_count)
    has_kueue_annotations = any(key.startswith(KUEUE_PREFIX) for key in annotations)
    return pods.PodSet(
        name=name,
        spec=spec,
        count=count,
        min_count=min_count,
        topology=_parse_topology_annotations(annotations) if has_kueue_annotations else None,
        labels=tuple(sorted([pair for pair in labels.items() if pair[0] not in _GENERATED_LABELS])),
        annotations=sort_pairs(annotations),
        attribution=read_attribution(labels, annotations),
    )


@lru_cache(maxsize=4096)
def _is_kueue_like_label(key: str) -> bool:
    """Whether `key` is one of Kueue's labels, or a probable misspelling of the queue label."""
    key = key.lower()
    return "kueue" in key or key.endswith("queue-name") or SequenceMatcher(None, key, QUEUE_LABEL).ratio() > 0.85


def _is_job_pod(pod: schema.Pod) -> bool:
    """Whether a job owns `pod`, or it has a Kueue label, annotation or scheduling gate."""
    metadata = pod.metadata
    owner_kinds = (kinds.find_kind(owner.api_version, owner.kind) for owner in metadata.owner_references)
    return (
        any(kind and kind.is_job and not kind.is_parent for kind in owner_kinds)
        or any(map(_is_kueue_like_label, metadata.labels))
        or any(key.startswith(KUEUE_PREFIX) for key in metadata.annotations)
        or any(gate.name.startswith(KUEUE_PREFIX) for gate in pod.spec.scheduling_gates)
    )


def normalize_pod(pod: schema.Pod, fields: RecordFields) -> pods.Pod | pods.OtherPod | None:
    """Return a full record for a job's pod, and an OtherPod for any other pod that uses a node's resources."""
    if _is_job_pod(pod):
        return build_full_pod(pod, fields)
    if pod.spec.node_name and pod.status.phase not in _TERMINAL_PHASES:
        return _build_other_pod(pod, fields)
    return None


def build_full_pod(pod: schema.Pod, fields: RecordFields) -> pods.Pod:
    status = pod.status
    containers = (*status.init_container_statuses, *status.container_statuses)
    finish_times = [container.state.terminated.finished_at for container in containers if container.state.terminated]
    scheduled = next(
        (convert_condition(condition) for condition in status.conditions if condition.type == "PodScheduled"), None
    )
    add_metadata_fields(pod.metadata, fields)
    if deadline := convert_time(pod.metadata.deletion_timestamp):
        fields["deleted_at"] = deadline - (pod.metadata.deletion_grace_period_seconds or 0)
    if status.phase in _TERMINAL_PHASES:
        fields["finished_at"] = convert_time(max(filter(None, finish_times), default=None))
    elif status.phase == "Pending":
        bound = find_true_condition(status.conditions, "PodScheduled")
        fields["started_at"] = convert_time(status.start_time or (bound.last_transition_time if bound else None))
        fields["has_sandbox"] = bool(find_true_condition(status.conditions, "PodReadyToStartContainers"))
        running_names = [container.name for container in status.init_container_statuses if container.state.running]
        fields["running_init_container"] = running_names[-1] if running_names else ""  # earlier ones are sidecars
    return pods.Pod(
        **fields,
        spec=convert_pod_spec(msgspec.structs.replace(pod.spec, node_name="")),
        topology=_parse_topology_annotations(pod.metadata.annotations) if fields.get("annotations") else None,
        node=pod.spec.node_name,
        phase=status.phase,
        ready=bool(find_true_condition(status.conditions, "Ready")),
        scheduled=scheduled if scheduled and scheduled.status is False else None,
        waiting_containers=tuple(
            pods.WaitingContainer(container.name, waiting.reason, container.image, waiting.message)
            for container in containers
            if (waiting := container.state.waiting)
        ),
        failures=tuple(filter(None, map(_convert_failure, containers))),
        reason=status.reason,
        volumes=tuple([_convert_volume(volume, fields["name"]) for volume in pod.spec.volumes]),
    )


def _convert_failure(status: schema.ContainerStatus) -> pods.ContainerFailure | None:
    state = status.state
    terminated = state.terminated or status.last_state.terminated
    if not terminated or (state.terminated and not terminated.exit_code):
        return None
    return pods.ContainerFailure(
        container=status.name,
        reason=terminated.reason,
        exit_code=terminated.exit_code,
        restart_count=status.restart_count,
        started_at=convert_time(terminated.started_at),
        finished_at=convert_time(terminated.finished_at),
        restarted_at=convert_time(state.running.started_at) if state.running else None,
    )


def _convert_volume(volume: schema.Volume, pod_name: str) -> pods.Volume:
    if volume.secret:
        return pods.Volume(volume.name, "Secret", volume.secret.secret_name)
    if volume.config_map:
        return pods.Volume(volume.name, "ConfigMap", volume.config_map.name)
    claim = volume.persistent_volume_claim
    # Kubernetes names an ephemeral volume's claim after the pod and the volume.
    return pods.Volume(volume.name, "PersistentVolumeClaim", claim.claim_name if claim else f"{pod_name}-{volume.name}")


def _strip_containers(containers: tuple[schema.Container, ...]) -> tuple[schema.Container, ...]:
    """Return `containers` with only the fields that determine their resource usage."""
    return tuple(
        schema.Container(resources=container.resources, restart_policy=container.restart_policy)
        for container in containers
    )


def _build_other_pod(pod: schema.Pod, fields: RecordFields) -> pods.OtherPod:
    spec = pod.spec
    stripped_spec = schema.PodSpec(
        containers=_strip_containers(spec.containers),
        init_containers=_strip_containers(spec.init_containers),
        resources=spec.resources,
        overhead=spec.overhead,
    )
    return pods.OtherPod(
        kind="Pod",
        name="",
        uid=fields["uid"],
        node=spec.node_name,
        spec=convert_pod_spec(stripped_spec),
        pod_name=fields["name"],
        pod_namespace=fields["namespace"],
        is_daemon=any(owner.kind in ("DaemonSet", "Node") for owner in pod.metadata.owner_references),
    )


def normalize_node(node: schema.Node, fields: RecordFields) -> pods.Node:
    ready_condition = next((condition for condition in node.status.conditions if condition.type == "Ready"), None)
    is_ready = bool(find_true_condition(node.status.conditions, "Ready"))
    return pods.Node(
        **fields,
        labels=node.metadata.labels,
        taints=tuple(map(convert_taint, node.spec.taints)),
        allocatable=convert_quantities(node.status.allocatable),
        ready=is_ready,
        unready_since=convert_time(ready_condition.last_transition_time) if ready_condition and not is_ready else None,
        unschedulable=node.spec.unschedulable,
        provider=node.spec.provider_id.removesuffix("://"),
    )
