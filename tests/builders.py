"""Builders for minimal Kubernetes manifests, and helpers that diagnose them."""

import json
from datetime import UTC, datetime

from msgspec.structs import replace

from kueueui.cluster import kinds
from kueueui.cluster.installation import EMPTY_INSTALLATION
from kueueui.cluster.normalize import normalize_object
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.records.cluster_config import INSTALLATION_KIND
from kueueui.records.snapshot import Coverage, Snapshot

KUEUE_PREFIX = "kueue.x-k8s.io/"
GPU = "nvidia.com/gpu"
NOW = 1_800_000_000
_API_VERSIONS = {"Job": "batch/v1", "CronJob": "batch/v1", "Deployment": "apps/v1", "RuntimeClass": "node.k8s.io/v1"}
_API_VERSIONS |= {"PriorityClass": "scheduling.k8s.io/v1", "Lease": "coordination.k8s.io/v1"}
_API_VERSIONS |= dict.fromkeys(["DeviceClass", "ResourceClaimTemplate", "ResourceSlice"], "resource.k8s.io/v1")
_API_VERSIONS |= {"JobSet": "jobset.x-k8s.io/v1alpha2", "PyTorchJob": "kubeflow.org/v1"}
_API_VERSIONS |= dict.fromkeys(["Pod", "Node", "Namespace", "LimitRange", "ResourceQuota", "Event", "ConfigMap"], "v1")


def format_time_ago(seconds):
    return f"{datetime.fromtimestamp(NOW - seconds, UTC):%FT%TZ}"


def build_object(
    kind, name, namespace=None, age=3600, labels=None, annotations=None, owner=None, version=None, **fields
):
    metadata = {"name": name, "uid": f"{kind}.{namespace}.{name}", "creationTimestamp": format_time_ago(age)}
    metadata |= {"labels": labels or {}, "annotations": annotations or {}} | (
        {"namespace": namespace} if namespace else {}
    )
    if owner:
        reference = {"kind": owner["kind"], "apiVersion": owner["apiVersion"], "controller": True}
        metadata["ownerReferences"] = [reference | {key: owner["metadata"][key] for key in ("name", "uid")}]
    return {
        "apiVersion": version or _API_VERSIONS.get(kind, KUEUE_PREFIX + "v1beta2"),
        "kind": kind,
        "metadata": metadata,
        **fields,
    }


def _build_resource_list(quantities):
    """Return a ResourceList, expanding the name "gpu" to `GPU`."""
    return {GPU if name == "gpu" else name: str(quantity) for name, quantity in quantities.items()}


def build_container(name="main", limits=None, sidecar=False, **requests):
    limits = ({"gpu": requests["gpu"]} if "gpu" in requests else {}) | (limits or {})  # as the API server requires
    resources = {"requests": _build_resource_list(requests), "limits": _build_resource_list(limits)}
    return {"name": name, "image": "runner", "resources": resources} | ({"restartPolicy": "Always"} if sidecar else {})


def build_pod_set(count=1, spec=None, name="main", metadata=None, extra=None, **requests):
    """Return a Workload pod set. `requests` defaults to one CPU."""
    template = {
        "metadata": metadata or {},
        "spec": {"containers": [build_container(**(requests or {"cpu": 1}))], **(spec or {})},
    }
    return {"name": name, "count": count, "template": template, **(extra or {})}


def build_condition(type_, status=True, reason="", message="", age=60):
    return {
        "type": type_,
        "status": str(status),
        "reason": reason,
        "message": message,
        "lastTransitionTime": format_time_ago(age),
    }


def build_job(
    name="train", pod_set=None, queue="batch", labels=None, namespace="team", suspend=True, status=None, **meta
):
    pod_set = pod_set or build_pod_set()
    template = pod_set["template"] | {"spec": {"restartPolicy": "Never"} | pod_set["template"]["spec"]}
    spec = {"suspend": suspend, "parallelism": pod_set["count"], "template": template}
    labels = {"app": name} | ({KUEUE_PREFIX + "queue-name": queue} if queue else {}) | (labels or {})
    return build_object("Job", name, namespace, labels=labels, spec=spec, status=status or {}, **meta)


def build_workload(
    name="train", *pod_sets, queue="batch", namespace="team", priority=0, spec=None, status=None, **meta
):
    spec = {"queueName": queue, "podSets": list(pod_sets) or [build_pod_set()], "priority": priority, **(spec or {})}
    return build_object("Workload", name, namespace, spec=spec, status=status or {}, **meta)


def build_admitted_workload(
    name, queue="pool", flavor="standard", conditions=None, status=None, spec=None, meta=None, **usage
):
    """Return a Workload admitted to `queue` with `usage` in `flavor`. `meta` is passed to `build_workload`."""
    meta = dict(meta or {})
    assignment = {"name": "main", "count": 1, "resourceUsage": _build_resource_list(usage)}
    assignment["flavors"] = dict.fromkeys(assignment["resourceUsage"], flavor)
    conditions = [build_condition("Admitted"), build_condition("PodsReady")] if conditions is None else conditions
    status = {"admission": {"clusterQueue": queue, "podSetAssignments": [assignment]}, **(status or {})}
    status["conditions"] = [build_condition("QuotaReserved"), *conditions]
    return build_workload(name, build_pod_set(**usage), spec=spec, status=status, **meta)


def build_pod(name, owner=None, spec=None, status=None, namespace="team", labels=None, annotations=None, **requests):
    spec = build_pod_set(spec=spec, **requests)["template"]["spec"]
    status = status or {"phase": "Pending"}
    return build_object(
        "Pod", name, namespace, age=30, labels=labels, annotations=annotations, owner=owner, spec=spec, status=status
    )


def build_node(name, labels=None, spec=None, ready=True, **allocatable):
    status = {
        "allocatable": _build_resource_list({"pods": 100, **allocatable}),
        "conditions": [build_condition("Ready", ready)],
    }
    return build_object(
        "Node", name, labels={"kubernetes.io/hostname": name, **(labels or {})}, spec=spec or {}, status=status
    )


def build_event(involved_object, reason, message, age=10):
    reference = {"kind": involved_object["kind"], "apiVersion": involved_object["apiVersion"]}
    reference |= {key: involved_object["metadata"][key] for key in ("name", "uid", "namespace")}
    fields = {"reason": reason, "message": message, "type": "Warning", "lastTimestamp": format_time_ago(age)}
    return build_object(
        "Event", f"{reason}-{age}".lower(), reference["namespace"], age, involvedObject=reference, **fields
    )


def _build_quota(resource, quota):
    quantities = quota if isinstance(quota, tuple) else (quota,)
    items = zip(("nominalQuota", "borrowingLimit", "lendingLimit"), quantities, strict=False)
    fields = {key: str(quantity) for key, quantity in items if quantity is not None}
    return {"name": GPU if resource == "gpu" else resource, **fields}


def build_resource_group(**quotas_by_flavor):
    """Return a resource group. Each quota is a nominal quota, or (nominal quota, borrowing limit, lending limit)."""
    flavors = [
        {"name": name, "resources": [_build_quota(resource, quota) for resource, quota in quotas.items()]}
        for name, quotas in quotas_by_flavor.items()
    ]
    return {"coveredResources": [quota["name"] for quota in flavors[0]["resources"]], "flavors": flavors}


def build_cluster_queue(name="pool", *groups, status=None, version=None, **spec):
    spec = {
        "namespaceSelector": {},
        "resourceGroups": list(groups) or [build_resource_group(standard={"cpu": 8})],
        **spec,
    }
    return build_object("ClusterQueue", name, spec=spec, status=status or {}, version=version)


def build_local_queue(name="batch", cluster_queue="pool", namespace="team", age=7200, **spec):
    return build_object("LocalQueue", name, namespace, age, spec={"clusterQueue": cluster_queue, **spec})


def build_flavor(name, **spec):
    return build_object("ResourceFlavor", name, spec=spec)


def build_limit_range(name="limits", type_="Container", **bounds):
    limit = {"type": type_} | {key: _build_resource_list(value) for key, value in bounds.items()}
    return build_object("LimitRange", name, "team", spec={"limits": [limit]})


def build_config(version="v1beta2", age=30, **settings):
    """Return Kueue's ConfigMap. By default it is so new that no timeout for Kueue's reaction has expired."""
    settings = {"integrations": {"frameworks": ["batch/job", "pod", "jobset.x-k8s.io/jobset"]}, **settings}
    text = json.dumps({"apiVersion": f"config.kueue.x-k8s.io/{version}", "kind": "Configuration", **settings})
    return build_object(
        "ConfigMap", "kueue-manager-config", "kueue-system", age, data={"controller_manager_config.yaml": text}
    )


def _normalize_manifest(manifest):
    if manifest["kind"] == INSTALLATION_KIND:
        return replace(EMPTY_INSTALLATION, version=manifest["version"], source="image", gates=manifest["gates"])
    api_version = manifest["apiVersion"]
    kind = kinds.find_kind(api_version, manifest["kind"])
    return normalize_object(kind, json.dumps(manifest).encode(), api_version)


def build_installation(version, **gates):
    """Return a pseudo-manifest for `build_records`: the version and feature gates of Kueue's Deployment."""
    return {"kind": INSTALLATION_KIND, "metadata": {"uid": INSTALLATION_KIND}, "version": version, "gates": gates}


def build_records(*objects, base=True):
    """Return the records of `objects`. A later object replaces an earlier one with the same UID.

    If `base` is true, they follow a valid configuration in which the LocalQueue team/batch has 8 CPU of quota.
    """
    if base:
        namespace = build_object("Namespace", "team")
        objects = (
            namespace,
            build_flavor("standard"),
            build_cluster_queue(),
            build_local_queue(),
            build_config(),
            *objects,
        )
    manifests_by_uid = {manifest["metadata"]["uid"]: manifest for manifest in objects}
    return [record for manifest in manifests_by_uid.values() if (record := _normalize_manifest(manifest))]


def build_engine(*objects, **coverage):
    """Return an Engine that has diagnosed `objects`, omitting the kinds in `coverage["unread"]`."""
    records = [record for record in build_records(*objects) if record.kind not in coverage.get("unread", ())]
    return diagnose_snapshot(Snapshot(records, NOW, Coverage(**coverage)))


def diagnose_objects(*objects, name="train", **coverage):
    """Diagnose `objects`, and return the verdict of the job named `name`."""
    return next(verdict for verdict in build_engine(*objects, **coverage).iter_verdicts() if verdict.name == name)


def get_cause_codes(verdict):
    return [cause.code for cause in verdict.causes]


def get_verdict_text(verdict):
    """Return the summary, cause messages, notes and remedies of `verdict` as one string."""
    messages = [cause.message for cause in verdict.causes] + [note.message for note in verdict.notes]
    remedies = [f"{remedy.text} {remedy.command}" for cause in verdict.causes for remedy in cause.remedies]
    return " ".join([verdict.summary, *messages, *remedies])


def assert_verdict(verdict, state, expected_codes, *phrases):
    """Assert the state, the space-separated `expected_codes` in order, and that each of `phrases` is in the text."""
    assert (verdict.state, get_cause_codes(verdict)) == (state, expected_codes.split()), get_verdict_text(verdict)
    for phrase in phrases:
        assert phrase in get_verdict_text(verdict)
