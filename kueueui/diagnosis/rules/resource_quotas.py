"""Rules for the namespace's ResourceQuotas, which the API server enforces when it creates a pod."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

from kueueui.diagnosis.cause_factories import build_cause, build_record_ref, build_resubmit_remedy
from kueueui.diagnosis.render.kubectl import build_kubectl_command, build_patch_command
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.formatting import format_amount, format_count, format_quantity, format_resource_amount, join_sentences
from kueueui.records.base import MilliQuantity
from kueueui.records.cluster_config import ResourceQuota
from kueueui.records.pods import PodSpec
from kueueui.records.verdict import Cause, Remedy
from kueueui.scheduler.label_matching import find_unmet_requirements
from kueueui.scheduler.pod_requests import compute_pod_requests, replace_requests


def compute_quota_usage(spec: PodSpec) -> dict[str, MilliQuantity]:
    """Return one pod's usage under every key that a ResourceQuota's spec.hard can have."""
    usage = {"pods": 1000, "count/pods": 1000}
    for resource, value in compute_pod_requests(spec).items():
        usage[f"requests.{resource}"] = value
        if "/" not in resource:
            usage[resource] = value
    limits_spec = replace_requests(spec, lambda container: container.limits)
    for resource, value in compute_pod_requests(limits_spec, pod_level=False).items():
        usage[f"limits.{resource}"] = value
    return usage


def _get_resource_name(key: str) -> str:
    return key.removeprefix("requests.").removeprefix("limits.").removeprefix("count/")


def _check_required_resources(spec: PodSpec, quota: ResourceQuota) -> Cause | None:
    """A quota on CPU or memory rejects a pod with a container that leaves it unset, unless the pod itself sets any."""
    if spec.requests or spec.limits:
        return None
    for key, _ in quota.hard:
        resource, field = _get_resource_name(key), "limits" if key.startswith("limits.") else "requests"
        for container in (*spec.containers, *spec.init_containers) if resource in ("cpu", "memory") else ():
            if resource not in dict(getattr(container, field)):
                return build_cause(
                    "pod-creation-forbidden",
                    "submitter",
                    f'the ResourceQuota "{quota.name}" requires {field}.{resource} in every container',
                    f'The ResourceQuota "{quota.name}" of this namespace limits {key}, so Kubernetes refuses to create '
                    f'a pod that does not set it. The container "{container.name}" has no {field}.{resource}.',
                    [build_record_ref(quota)],
                    [build_resubmit_remedy(f"with resources.{field}.{resource} in every container")],
                )
    return None


def is_in_scope(store: ObjectStore, spec: PodSpec, quota: ResourceQuota) -> bool:
    """Return whether `quota` is known to apply to a pod with `spec`. CrossNamespacePodAffinity never matches."""
    if not quota.scopes:
        return not quota.scoped
    resources = (item.requests + item.limits for item in (*spec.containers, *spec.init_containers))
    quantities = chain(spec.requests, spec.limits, *resources)
    is_best_effort = not any(value for name, value in quantities if name in ("cpu", "memory"))
    pod_scopes = {
        "BestEffort" if is_best_effort else "NotBestEffort": "",
        "NotTerminating" if spec.deadline_seconds is None else "Terminating": "",
    }
    if spec.priority_class:
        pod_scopes["PriorityClass"] = spec.priority_class
    elif default_class := store.get_derived("default class"):
        pod_scopes["PriorityClass"] = default_class.name
    elif store.get_coverage_gap("PriorityClass") and any(scope.key == "PriorityClass" for scope in quota.scopes):
        return False
    return not find_unmet_requirements(quota.scopes, pod_scopes)


def check_resource_quotas(
    store: ObjectStore, spec: PodSpec, quotas: Sequence[ResourceQuota], pod_count: int
) -> Iterator[Cause]:
    """Yield a cause for each quota that rejects a pod with `spec`. `pod_count` such pods are to be created.

    The cause blocks if the pod alone exceeds the hard limit, and is temporary if it does so only with status.used.
    """
    pod_usage = compute_quota_usage(spec) if quotas else {}
    for quota in quotas:
        if not is_in_scope(store, spec, quota):
            continue
        if cause := _check_required_resources(spec, quota):
            yield cause
        used = dict(quota.used)
        exceeded = [
            (key, hard_limit)
            for key, hard_limit in quota.hard
            if pod_usage.get(key) and pod_usage[key] + used.get(key, 0) > hard_limit
        ]
        if not exceeded:
            continue
        # Prefer a limit that the pod exceeds by itself.
        key, hard_limit = max(exceeded, key=lambda item: pod_usage[item[0]] > item[1])
        is_permanent = pod_usage[key] > hard_limit
        resource = _get_resource_name(key)
        raised_limits = {
            name: format_quantity(_get_resource_name(name), required)
            for name, limit in quota.hard
            if pod_usage.get(name) and (required := pod_usage[name] * pod_count + used.get(name, 0)) > limit
        }
        yield build_cause(
            "pod-creation-forbidden",
            "admin" if is_permanent else "nobody",
            f'the ResourceQuota "{quota.name}" of its namespace leaves no room for its pods',
            join_sentences(
                f'Apart from Kueue\'s quota, this namespace has a ResourceQuota "{quota.name}" that allows',
                f"{format_resource_amount(resource, hard_limit)} in all ({key}).",
                f"One pod needs {format_amount(resource, pod_usage[key])},",
                "so Kubernetes refuses to create it."
                if is_permanent
                else "and other pods leave less than that for now.",
            ),
            [build_record_ref(quota)],
            [
                Remedy(
                    f"An admin can raise the ResourceQuota; this makes room for {format_count(pod_count, 'pod')}.",
                    build_patch_command(
                        "resourcequota", quota.name, {"spec": {"hard": raised_limits}}, quota.namespace
                    ),
                ),
                build_resubmit_remedy("with smaller pods") if is_permanent else None,
            ],
        )


def check_total_usage(
    store: ObjectStore, pod_counts: Sequence[tuple[PodSpec, int]], quota: ResourceQuota
) -> Cause | None:
    """Return a cause if pods that must run together exceed a hard limit of `quota` by themselves."""
    total: Counter[str] = Counter()
    for spec, pod_count in pod_counts:
        if is_in_scope(store, spec, quota):
            total.update({key: value * pod_count for key, value in compute_quota_usage(spec).items()})
    exceeded = {key: hard_limit for key, hard_limit in quota.hard if total[key] > hard_limit}
    if not exceeded:
        return None
    key, hard_limit = next(iter(exceeded.items()))
    resource = _get_resource_name(key)
    remedies = [
        Remedy(
            "An admin can raise the ResourceQuota.",
            build_kubectl_command("edit", "resourcequota", quota.name, namespace=quota.namespace),
        ),
        build_resubmit_remedy("with fewer or smaller pods"),
    ]
    return build_cause(
        "pod-creation-forbidden",
        "admin",
        f'the ResourceQuota "{quota.name}" of its namespace cannot hold all of its pods at once',
        f'The ResourceQuota "{quota.name}" of this namespace allows {format_resource_amount(resource, hard_limit)} '
        f"in all ({key}). The job's pods need {format_amount(resource, total[key])} together, "
        "so Kubernetes refuses to create some of them.",
        [build_record_ref(quota)],
        remedies,
    )
