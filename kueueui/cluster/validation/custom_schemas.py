"""JSON Schemas of the custom resources, which refer to Kubernetes' own definitions for pod templates and metadata.

Kueue's kinds reject every unknown field. The operators' kinds change more often, so they reject only a field whose
name is close to a known one.
"""

from kueueui.cluster.validation.fields import Json

ALLOWS_NEW_FIELDS = "x-allows-new-fields"
RENAMED_FIELDS = "x-renamed-fields"  # by the name in another API version

_STRING, _INTEGER, _BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
_STRING_MAP = {"type": "object", "additionalProperties": _STRING}
_QUANTITY = {"type": ["string", "number"]}


def build_reference(name: str) -> Json:
    return {"$ref": f"#/$defs/io.k8s.{name}"}


def _build_closed(untyped_fields: str = "", required: str = "", **typed_fields: Json) -> Json:
    """Build an object's schema. `untyped_fields` and `required` are space-separated names."""
    properties: Json = {name: {} for name in (*untyped_fields.split(), *required.split())} | typed_fields
    return {"type": "object", "properties": properties, "required": required.split(), "additionalProperties": False}


def _build_open(untyped_fields: str = "", required: str = "", **typed_fields: Json) -> Json:
    return _build_closed(untyped_fields, required, **typed_fields) | {ALLOWS_NEW_FIELDS: True}


def _build_array(items: Json, min_items: int = 0) -> Json:
    return {"type": "array", "items": items, "minItems": min_items}


def _build_enum(values: str) -> Json:
    return {"enum": values.split()}


_METADATA = build_reference("apimachinery.pkg.apis.meta.v1.ObjectMeta")
_POD_TEMPLATE = build_reference("api.core.v1.PodTemplateSpec")
_RESOURCES = build_reference("api.core.v1.ResourceRequirements")
_TOLERATIONS = _build_array(build_reference("api.core.v1.Toleration"))

_STOP_POLICY = _build_enum("None Hold HoldAndDrain")
_FAIR_SHARING = _build_closed(weight=_QUANTITY)
_QUOTA = _build_closed(
    required="name nominalQuota", name=_STRING, nominalQuota=_QUANTITY, borrowingLimit=_QUANTITY, lendingLimit=_QUANTITY
)
_FLAVOR_QUOTAS = _build_closed(required="name resources", name=_STRING, resources=_build_array(_QUOTA, 1))
_RESOURCE_GROUPS = _build_array(
    _build_closed(
        required="coveredResources flavors",
        coveredResources=_build_array(_STRING, 1),
        flavors=_build_array(_FLAVOR_QUOTAS, 1),
    )
)
_PREEMPTION = _build_closed(
    withinClusterQueue=_build_enum("Never LowerPriority LowerOrNewerEqualPriority"),
    reclaimWithinCohort=_build_enum("Never LowerPriority Any"),
    borrowWithinCohort=_build_closed(policy=_build_enum("Never LowerPriority"), maxPriorityThreshold=_INTEGER),
)


def _build_cluster_queue_spec(is_v1beta1: bool) -> Json:
    version_fields = (
        {"cohort": _STRING, "admissionChecks": _build_array(_STRING)} if is_v1beta1 else {"cohortName": _STRING}
    )
    check_rule = _build_closed(required="name", name=_STRING, onFlavors=_build_array(_STRING))
    spec = _build_closed(
        "concurrentAdmissionPolicy",
        "",
        admissionChecksStrategy=_build_closed(admissionChecks=_build_array(check_rule)),
        admissionScope=_build_closed(
            admissionMode=_build_enum("UsageBasedAdmissionFairSharing NoAdmissionFairSharing")
        ),
        fairSharing=_FAIR_SHARING,
        flavorFungibility=_build_closed(
            whenCanBorrow=_build_enum("MayStopSearch TryNextFlavor" + " Borrow" * is_v1beta1),
            whenCanPreempt=_build_enum("MayStopSearch TryNextFlavor" + " Preempt" * is_v1beta1),
            preference=_build_enum("BorrowingOverPreemption PreemptionOverBorrowing"),
        ),
        namespaceSelector=build_reference("apimachinery.pkg.apis.meta.v1.LabelSelector"),
        preemption=_PREEMPTION,
        queueingStrategy=_build_enum("BestEffortFIFO StrictFIFO"),
        resourceGroups=_RESOURCE_GROUPS,
        stopPolicy=_STOP_POLICY,
        **version_fields,
    )
    renamed = {"cohort": "cohortName", "cohortName": "cohort", "admissionChecks": "admissionChecksStrategy"}
    return spec | {RENAMED_FIELDS: renamed}


def _build_cohort_spec(parent_field: str) -> Json:
    spec = _build_closed("", "", fairSharing=_FAIR_SHARING, resourceGroups=_RESOURCE_GROUPS, **{parent_field: _STRING})
    return spec | {RENAMED_FIELDS: {"parent": "parentName", "parentName": "parent"}}


_JOB_SET_SPEC = _build_open(
    "coordinator failurePolicy managedBy network startupPolicy successPolicy volumeClaimPolicies",
    replicatedJobs=_build_array(
        _build_open(
            "dependsOn groupName",
            "name template",
            name=_STRING,
            replicas=_INTEGER,
            template=build_reference("api.batch.v1.JobTemplateSpec"),
        )
    ),
    suspend=_BOOLEAN,
    ttlSecondsAfterFinished=_INTEGER,
)
_RAY_GROUP_FIELDS = {"template": _POD_TEMPLATE, "rayStartParams": _STRING_MAP}
_RAY_CLUSTER_SPEC = _build_open(
    "authOptions autoscalerOptions gcsFaultToleranceOptions headServiceAnnotations managedBy upgradeStrategy",
    "headGroupSpec",
    enableInTreeAutoscaling=_BOOLEAN,
    headGroupSpec=_build_open(
        "enableIngress headService labels resources serviceType", "template", **_RAY_GROUP_FIELDS
    ),
    rayVersion=_STRING,
    suspend=_BOOLEAN,
    workerGroupSpecs=_build_array(
        _build_open(
            "idleTimeoutSeconds labels resources scaleStrategy suspend",
            "groupName template",
            groupName=_STRING,
            **dict.fromkeys(("replicas", "minReplicas", "maxReplicas", "numOfHosts"), _INTEGER),
            **_RAY_GROUP_FIELDS,
        )
    ),
)
_SPARK_ROLE = _build_open(
    "coreLimit coreRequest memoryLimit memoryOverhead",
    cores=_INTEGER,
    instances=_INTEGER,
    memory=_STRING,
    labels=_STRING_MAP,
    annotations=_STRING_MAP,
    nodeSelector=_STRING_MAP,
    tolerations=_TOLERATIONS,
)
_RUNTIME_SPEC = _build_open(
    "podGroupPolicy",
    mlPolicy=_build_open(numNodes=_INTEGER),
    template=_build_open(metadata=_METADATA, spec=_JOB_SET_SPEC),
)


def _build_kubeflow_spec(field_name: str) -> Json:
    replica_spec = _build_open("restartPolicy", replicas=_INTEGER, template=_POD_TEMPLATE)
    replica_specs = {"type": "object", "additionalProperties": replica_spec}
    return _build_open("runPolicy", field_name, **{field_name: replica_specs})


# By kind, or by kind and version where a version differs.
_SPECS: dict[str, Json] = {
    "AdmissionCheck": _build_closed(
        "retryDelayMinutes",
        "controllerName",
        controllerName=_STRING,
        parameters=_build_closed(required="apiGroup kind name"),
    ),
    "ClusterQueue": _build_cluster_queue_spec(is_v1beta1=False),
    "ClusterQueue/v1beta1": _build_cluster_queue_spec(is_v1beta1=True),
    "Cohort": _build_cohort_spec("parentName"),
    "Cohort/v1alpha1": _build_cohort_spec("parent"),
    "LocalQueue": _build_closed(clusterQueue=_STRING, fairSharing=_FAIR_SHARING, stopPolicy=_STOP_POLICY),
    "ProvisioningRequestConfig": _build_closed(
        "podSetMergePolicy podSetUpdates retryStrategy",
        "provisioningClassName",
        managedResources=_build_array(_STRING),
        parameters=_STRING_MAP,
    ),
    "ResourceFlavor": _build_closed(
        nodeLabels=_STRING_MAP,
        nodeTaints=_build_array(build_reference("api.core.v1.Taint")),
        tolerations=_TOLERATIONS,
        topologyName=_STRING,
    ),
    "Topology": _build_closed(
        required="levels", levels=_build_array(_build_closed(required="nodeLabel", nodeLabel=_STRING), 1)
    ),
    "Workload": _build_open(
        "active maximumExecutionTimeSeconds priority priorityBoost priorityClassName priorityClassRef "
        "priorityClassSource queueName",
        podSets=_build_array(_build_open("count minCount name topologyRequest", "template", template=_POD_TEMPLATE)),
    ),
    "AppWrapper": _build_open(
        "managedBy suspend",
        "components",
        components=_build_array(
            _build_open(
                "annotations podSetInfos",
                "template",
                template={"type": "object"},
                podSets=_build_array(_build_open("annotations", "path", path=_STRING, replicas=_INTEGER)),
            )
        ),
    ),
    "JobSet": _JOB_SET_SPEC,
    "LeaderWorkerSet": _build_open(
        "networkConfig rolloutStrategy startupPolicy",
        "leaderWorkerTemplate",
        replicas=_INTEGER,
        leaderWorkerTemplate=_build_open(
            "restartPolicy subGroupPolicy",
            "workerTemplate",
            size=_INTEGER,
            leaderTemplate=_POD_TEMPLATE,
            workerTemplate=_POD_TEMPLATE,
        ),
    ),
    "JAXJob": _build_kubeflow_spec("jaxReplicaSpecs"),
    "MPIJob": _build_kubeflow_spec("mpiReplicaSpecs"),
    "PaddleJob": _build_kubeflow_spec("paddleReplicaSpecs"),
    "PyTorchJob": _build_kubeflow_spec("pytorchReplicaSpecs"),
    "TFJob": _build_kubeflow_spec("tfReplicaSpecs"),
    "XGBoostJob": _build_kubeflow_spec("xgbReplicaSpecs"),
    "RayCluster": _RAY_CLUSTER_SPEC,
    "RayJob": _build_open(
        "entrypoint submissionMode",
        clusterSelector=_STRING_MAP,
        rayClusterSpec=_RAY_CLUSTER_SPEC,
        shutdownAfterJobFinishes=_BOOLEAN,
        submitterPodTemplate=_POD_TEMPLATE,
        suspend=_BOOLEAN,
    ),
    "RayService": _build_open(rayClusterConfig=_RAY_CLUSTER_SPEC),
    "SparkApplication": _build_open(
        "dynamicAllocation mode", driver=_SPARK_ROLE, executor=_SPARK_ROLE, sparkConf=_STRING_MAP
    ),
    "TrainJob": _build_open(
        "initializer managedBy podSpecOverrides podTemplateOverrides runtimePatches",
        "runtimeRef",
        runtimeRef=_build_open("apiGroup kind", "name"),
        suspend=_BOOLEAN,
        trainer=_build_open("args command env image numProcPerNode", numNodes=_INTEGER, resourcesPerNode=_RESOURCES),
    ),
    "TrainingRuntime": _RUNTIME_SPEC,
    "ClusterTrainingRuntime": _RUNTIME_SPEC,
}


def build_custom_schema(kind: str, version: str) -> Json:
    """Return the schema of a custom resource. Only the metadata of an unknown `kind` is validated."""
    if kind == "WorkloadPriorityClass":
        return _build_closed("apiVersion kind", "value", metadata=_METADATA, value=_INTEGER, description=_STRING)
    if spec := _SPECS.get(f"{kind}/{version}") or _SPECS.get(kind):
        return _build_closed("apiVersion kind", "spec" if spec["required"] else "", metadata=_METADATA, spec=spec)
    return {"properties": {"metadata": _METADATA}}
