"""Manifests that one edit makes invalid. Tests give each to the offline validation and to a real cluster."""

from copy import deepcopy
from typing import NamedTuple

import pytest

from kueueui.cluster import kinds
from kueueui.cluster.validation.fields import parse_path
from tests.builders import GPU, KUEUE_PREFIX, build_resource_group
from tests.harness.cluster import ApiError


class InvalidCase(NamedTuple):
    original: dict
    path: str
    value: object  # None removes the field
    expected_message: str

    def build_manifest(self):
        manifest = parent = deepcopy(self.original)
        *ancestors, key = parse_path(self.path)
        for segment in ancestors:
            parent = parent[segment] if isinstance(segment, int) else parent.setdefault(segment, {})
        if self.value is None:
            del parent[key]
        else:
            parent[key] = self.value
        return manifest

    def assert_rejected_by(self, cluster, namespace):
        kind = self.original["kind"]
        scope = namespace if kinds.get_kind(kind).namespaced else None
        path = cluster.get_collection_path(self.original["apiVersion"], kind, scope)
        query = {"dryRun": "All", "fieldValidation": "Strict"}
        cluster.request("POST", path, json=self.original, params=query)
        with pytest.raises(ApiError) as raised:
            cluster.request("POST", path, json=self.build_manifest(), params=query)
        assert raised.value.status in (400, 403, 422)


def build_manifest(api_version, kind, **spec):
    metadata = {"name": "example", "labels": {KUEUE_PREFIX + "queue-name": "batch"}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def build_template(**spec):
    container = {"name": "main", "image": "runner", "resources": {"requests": {"cpu": "1"}}}
    return {"metadata": {"labels": {"app": "example"}}, "spec": {"containers": [container], **spec}}


JOB = build_manifest("batch/v1", "Job", parallelism=2, template=build_template(restartPolicy="Never"))
CRON_JOB = build_manifest("batch/v1", "CronJob", schedule="@daily", jobTemplate={"spec": JOB["spec"]})
POD = build_manifest("v1", "Pod", **build_template()["spec"])
DEPLOYMENT = build_manifest(
    "apps/v1", "Deployment", selector={"matchLabels": {"app": "example"}}, template=build_template()
)
_POD_SPEC = "spec.template.spec"
_CONTAINER = f"{_POD_SPEC}.containers[0]"
_AFFINITY = f"{_POD_SPEC}.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms"

BUILT_IN_CASES = {
    "misspelled field": InvalidCase(JOB, f"{_CONTAINER}.resource", {}, "unknown field; did you mean resources?"),
    "wrong letter case": InvalidCase(JOB, f"{_POD_SPEC}.nodeselector", {}, "did you mean nodeSelector?"),
    "wrong indentation": InvalidCase(JOB, "spec.restartPolicy", "Never", "check its spelling and indentation"),
    "no pod spec": InvalidCase(JOB, _POD_SPEC, None, "spec.template.spec is required"),
    "no spec": InvalidCase(JOB, "spec", None, "spec is required"),
    "no containers": InvalidCase(JOB, f"{_POD_SPEC}.containers", [], "at least one container"),
    "no image": InvalidCase(JOB, f"{_CONTAINER}.image", None, "image is required"),
    "no restart policy": InvalidCase(JOB, f"{_POD_SPEC}.restartPolicy", None, "must be Never or OnFailure"),
    "upper-case name": InvalidCase(JOB, "metadata.name", "Train_1", "metadata.name may contain only"),
    "long name": InvalidCase(JOB, "metadata.name", "a" * 64, "at most 63 characters"),
    "numeric label": InvalidCase(JOB, "metadata.labels.version", 2, "must be a string; put the value in quotes"),
    "numeric label key": InvalidCase(JOB, "metadata.labels", {"2": 2}, "put the value in quotes"),
    "label with a space": InvalidCase(JOB, "metadata.labels.owner", "a b", "metadata.labels.owner must be"),
    "boolean variable": InvalidCase(JOB, f"{_CONTAINER}.env", [{"name": "A", "value": True}], "env[0].value must be"),
    "quoted count": InvalidCase(JOB, "spec.parallelism", "2", "must be an integer; remove the quotes"),
    "negative count": InvalidCase(JOB, "spec.parallelism", -1, "must not be negative"),
    "command as a string": InvalidCase(JOB, f"{_CONTAINER}.command", "run", "command must be a list"),
    "container name": InvalidCase(JOB, f"{_CONTAINER}.name", "my_main", "containers[0].name must be"),
    "pull policy": InvalidCase(JOB, f"{_CONTAINER}.imagePullPolicy", "always", "must be one of Always"),
    "GPU without a limit": InvalidCase(JOB, f"{_CONTAINER}.resources.requests[{GPU}]", 1, "needs an equal limit"),
    "fractional GPU": InvalidCase(JOB, f"{_CONTAINER}.resources.limits[{GPU}]", 0.5, "must be an integer"),
    "unprefixed resource": InvalidCase(JOB, f"{_CONTAINER}.resources.limits.gpu", 1, "not a container resource"),
    "undefined volume": InvalidCase(
        JOB, f"{_CONTAINER}.volumeMounts", [{"name": "data", "mountPath": "/data"}], "one of the pod's volumes"
    ),
    "port range": InvalidCase(JOB, f"{_CONTAINER}.ports", [{"containerPort": 70000}], "from 1 to 65535"),
    "toleration value": InvalidCase(
        JOB, f"{_POD_SPEC}.tolerations", [{"key": "a", "operator": "Exists", "value": "b"}], "must be empty"
    ),
    "affinity values": InvalidCase(
        JOB, _AFFINITY, [{"matchExpressions": [{"key": "a", "operator": "In"}]}], "values must not be empty"
    ),
    "indexed without completions": InvalidCase(JOB, "spec.completionMode", "Indexed", "completions is required"),
    "schedule": InvalidCase(CRON_JOB, "spec.schedule", "0 0 * * * *", "must have 5 fields"),
    "long CronJob name": InvalidCase(CRON_JOB, "metadata.name", "a" * 53, "at most 52 characters"),
    "no selector": InvalidCase(DEPLOYMENT, "spec.selector", None, "spec.selector is required"),
    "selector mismatch": InvalidCase(DEPLOYMENT, "spec.selector.matchLabels.app", "other", "must match"),
    "Deployment restart policy": InvalidCase(DEPLOYMENT, f"{_POD_SPEC}.restartPolicy", "Never", "must be Always"),
    "pod restart policy": InvalidCase(POD, "spec.restartPolicy", "never", "must be one of Always"),
}

_KUEUE_API = KUEUE_PREFIX + "v1beta2"
_GROUPS = [build_resource_group(standard={"cpu": 8, "memory": "8Gi"})]
QUEUE = build_manifest(_KUEUE_API, "ClusterQueue", resourceGroups=_GROUPS)
COHORT_QUEUE = build_manifest(_KUEUE_API, "ClusterQueue", cohortName="all", resourceGroups=_GROUPS)
FLAVOR = build_manifest(_KUEUE_API, "ResourceFlavor")
TOPOLOGY = build_manifest(_KUEUE_API, "Topology", levels=[{"nodeLabel": "rack"}, {"nodeLabel": "host"}])
_RAY_CLUSTER_SPEC = {
    "headGroupSpec": {"rayStartParams": {}, "template": build_template()},
    "workerGroupSpecs": [{"groupName": "workers", "rayStartParams": {}, "template": build_template()}],
}
RAY_JOB = build_manifest("ray.io/v1", "RayJob", shutdownAfterJobFinishes=True, rayClusterSpec=_RAY_CLUSTER_SPEC)
JOB_SET = build_manifest(
    "jobset.x-k8s.io/v1alpha2", "JobSet", replicatedJobs=[{"name": "workers", "template": {"spec": JOB["spec"]}}]
)
_QUOTAS = "spec.resourceGroups[0].flavors[0].resources"
_TEMPLATE_ANNOTATIONS = "spec.template.metadata.annotations"
_REQUIRED = KUEUE_PREFIX + "podset-required-topology"


def _format_annotation_path(suffix):
    return f"metadata.annotations[{KUEUE_PREFIX}{suffix}]"


CUSTOM_RESOURCE_CASES = {
    "field of v1beta1": InvalidCase(QUEUE, "spec.cohort", "all", "not a field of this apiVersion; use cohortName"),
    "value of v1beta1": InvalidCase(QUEUE, "spec.flavorFungibility.whenCanBorrow", "Borrow", "one of MayStopSearch"),
    "strategy": InvalidCase(QUEUE, "spec.queueingStrategy", "FIFO", "one of BestEffortFIFO, StrictFIFO"),
    "resource order": InvalidCase(QUEUE, "spec.resourceGroups[0].coveredResources", ["memory", "cpu"], "same order"),
    "uncovered quota": InvalidCase(QUEUE, "spec.resourceGroups[0].coveredResources", ["cpu"], "same order"),
    "repeated group": InvalidCase(QUEUE, "spec.resourceGroups", _GROUPS * 2, "is a duplicate"),
    "limit without a cohort": InvalidCase(QUEUE, f"{_QUOTAS}[0].borrowingLimit", 1, "requires a cohort"),
    "lending above nominal": InvalidCase(COHORT_QUEUE, f"{_QUOTAS}[0].lendingLimit", 9, "must not exceed nominalQuota"),
    "borrowing preemption": InvalidCase(
        COHORT_QUEUE, "spec.preemption.borrowWithinCohort.policy", "LowerPriority", "while reclaimWithinCohort"
    ),
    "flavor preference": InvalidCase(
        QUEUE, "spec.flavorFungibility.preference", "BorrowingOverPreemption", "to be TryNextFlavor"
    ),
    "labels outside spec": InvalidCase(FLAVOR, "nodeLabels", {"a": "b"}, "nodeLabels is an unknown field"),
    "topology without labels": InvalidCase(FLAVOR, "spec.topologyName", "racks", "at least one entry in nodeLabels"),
    "hostname level": InvalidCase(TOPOLOGY, "spec.levels[0].nodeLabel", "kubernetes.io/hostname", "the last level"),
    "queue name": InvalidCase(JOB, f"metadata.labels[{KUEUE_PREFIX}queue-name]", "My_Queue", "may contain only"),
    "time limit": InvalidCase(JOB, f"metadata.labels[{KUEUE_PREFIX}max-exec-time-seconds]", "1h", "positive integer"),
    "minimum equals all": InvalidCase(JOB, _format_annotation_path("job-min-parallelism"), "2", "pod count, 2"),
    "equal completions": InvalidCase(
        JOB, _format_annotation_path("job-completions-equal-parallelism"), "true", "requires completionMode"
    ),
    "two topology modes": InvalidCase(
        JOB, _TEMPLATE_ANNOTATIONS, {_REQUIRED: "a", KUEUE_PREFIX + "podset-preferred-topology": "a"}, "be combined"
    ),
    "slice without a level": InvalidCase(
        JOB, _TEMPLATE_ANNOTATIONS, {KUEUE_PREFIX + "podset-slice-size": "2"}, "requires the annotation"
    ),
    "group without a size": InvalidCase(POD, f"metadata.labels[{KUEUE_PREFIX}pod-group-name]", "a", "every pod"),
    "no shutdown": InvalidCase(RAY_JOB, "spec.shutdownAfterJobFinishes", None, "must be true"),
    "Ray autoscaling": InvalidCase(RAY_JOB, "spec.rayClusterSpec.enableInTreeAutoscaling", True, "elastic-job"),
    "selector and cluster": InvalidCase(RAY_JOB, "spec.clusterSelector", {"a": "b"}, "cannot be combined"),
    "reserved group name": InvalidCase(
        RAY_JOB, "spec.rayClusterSpec.workerGroupSpecs[0].groupName", "head", "reserved"
    ),
    "misspelled operator field": InvalidCase(JOB_SET, "spec.replicatedJobs[0].replica", 2, "did you mean replicas?"),
    "misspelled template field": InvalidCase(
        JOB_SET, f"spec.replicatedJobs[0].template.{_CONTAINER}.resource", {}, "did you mean resources?"
    ),
    "elastic JobSet": InvalidCase(JOB_SET, _format_annotation_path("elastic-job"), "true", "not supported"),
}
