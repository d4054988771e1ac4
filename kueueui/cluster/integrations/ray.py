"""KubeRay's RayCluster, RayJob and RayService."""

from typing import Any

from msgspec.structs import replace

from kueueui.cluster.integrations.base import Integration, ReplicaSpec, add_job_fields, build_job_kind
from kueueui.cluster.normalize.metadata import RecordFields, convert_time
from kueueui.cluster.normalize.pods import build_pod_set
from kueueui.cluster.normalize.quantities import parse_quantity
from kueueui.cluster.schema.base import RAY_FAULT_TOLERANCE_ANNOTATION, ApiObject, ApiStruct, Int32, Int64, Time
from kueueui.cluster.schema.pods import Container, PodSpec, PodTemplate, ResourceRequirements
from kueueui.records.jobs import Job
from kueueui.records.pods import PodSet
from kueueui.scheduler.releases import Feature

# The KubeRay operator's defaults, which Kueue includes in a Workload's requests.
_AUTOSCALER_RESOURCES = ResourceRequirements(
    requests={"cpu": "500m", "memory": "512Mi"}, limits={"cpu": "500m", "memory": "512Mi"}
)
_SUBMITTER_CONTAINER = Container(
    "ray-job-submitter",
    resources=ResourceRequirements(requests={"cpu": "500m", "memory": "200Mi"}, limits={"cpu": "1", "memory": "1Gi"}),
)
_REDIS_CLEANUP_REQUESTS = {"cpu": "200m", "memory": "256Mi"}


class WorkerGroupSpec(ReplicaSpec, frozen=True):
    replicas: Int32 = 0  # the CRD's default
    group_name: str = ""
    num_of_hosts: Int32 = 1


class AutoscalerOptions(ApiStruct, frozen=True):
    resources: ResourceRequirements | None = None


class RayClusterSpec(ApiStruct, frozen=True):
    head_group_spec: ReplicaSpec = ReplicaSpec()
    worker_group_specs: tuple[WorkerGroupSpec, ...] = ()
    enable_in_tree_autoscaling: bool = False
    autoscaler_options: AutoscalerOptions = AutoscalerOptions()
    gcs_fault_tolerance_options: ApiStruct | None = None  # presence only: it contains a password
    suspend: bool = False
    managed_by: str = ""


class RayCluster(ApiObject, frozen=True):
    spec: RayClusterSpec = RayClusterSpec()


class RayJobSpec(ApiStruct, frozen=True):
    ray_cluster_spec: RayClusterSpec | None = None
    cluster_selector: dict[str, str] = {}
    submission_mode: str = "K8sJobMode"
    submitter_pod_template: PodTemplate | None = None
    active_deadline_seconds: Int64 | None = None
    suspend: bool = False
    managed_by: str = ""


class RayJobStatus(ApiStruct, frozen=True):
    job_status: str = ""
    job_deployment_status: str = ""
    start_time: Time = None
    end_time: Time = None


class RayJob(ApiObject, frozen=True):
    spec: RayJobSpec = RayJobSpec()
    status: RayJobStatus = RayJobStatus()


class RayServiceSpec(ApiStruct, frozen=True):
    ray_cluster_config: RayClusterSpec = RayClusterSpec()
    managed_by: str = ""


class RayService(ApiObject, frozen=True):
    spec: RayServiceSpec = RayServiceSpec()


def build_group_pod_sets(spec: RayClusterSpec, head_template: PodTemplate) -> tuple[PodSet, ...]:
    """Return one pod set for the head and one for each worker group."""
    workers = (
        build_pod_set(group.group_name.lower(), group.template, group.replicas * max(group.num_of_hosts, 1))
        for group in spec.worker_group_specs
    )
    return (build_pod_set("head", head_template), *workers)


def _add_redis_cleanup_requests(container: Container) -> Container:
    """Raise the requests of `container` to at least those of the Redis cleanup Job."""
    resources = container.resources
    requests = resources.requests | {
        name: max(minimum, resources.requests.get(name, 0), key=lambda quantity: parse_quantity(quantity, name))
        for name, minimum in _REDIS_CLEANUP_REQUESTS.items()
    }
    return replace(container, resources=replace(resources, requests=requests))


def _build_pod_set_fields(
    job: ApiObject, spec: RayClusterSpec, has_sidecar: bool = False, other_pod_sets: tuple[PodSet, ...] = ()
) -> dict[str, Any]:
    """Return a Job's `pod_sets` and `former_pod_sets`. Newer releases count more of what KubeRay adds to the head."""
    head = spec.head_group_spec.template
    containers = list(head.spec.containers)

    def build_pod_sets() -> tuple[PodSet, ...]:
        head_template = replace(head, spec=replace(head.spec, containers=tuple(containers)))
        return (*build_group_pod_sets(spec, head_template), *other_pod_sets)

    former_pod_sets = []
    fault_tolerant = job.metadata.annotations.get(RAY_FAULT_TOLERANCE_ANNOTATION, "").lower() == "true"
    if containers and (fault_tolerant or spec.gcs_fault_tolerance_options):
        former_pod_sets.append((Feature.RAY_REDIS_CLEANUP.value, build_pod_sets()))
        containers[0] = _add_redis_cleanup_requests(containers[0])
    if has_sidecar:
        former_pod_sets.append((Feature.RAY_SIDECAR_SUBMITTER.value, build_pod_sets()))
        containers.append(_SUBMITTER_CONTAINER)
    if spec.enable_in_tree_autoscaling:
        former_pod_sets.append((Feature.RAY_AUTOSCALER_SIDECAR.value, build_pod_sets()))
        autoscaler = Container("autoscaler", resources=spec.autoscaler_options.resources or _AUTOSCALER_RESOURCES)
        containers.insert(len(head.spec.containers), autoscaler)
    return {"pod_sets": build_pod_sets(), "former_pod_sets": tuple(former_pod_sets)}


def normalize_ray_cluster(cluster: RayCluster, fields: RecordFields) -> Job:
    fields |= _build_pod_set_fields(cluster, cluster.spec)
    return Job(
        **add_job_fields(cluster, fields), suspended=cluster.spec.suspend, managing_controller=cluster.spec.managed_by
    )


def normalize_ray_service(service: RayService, fields: RecordFields) -> Job:
    cluster_spec = service.spec.ray_cluster_config
    fields |= _build_pod_set_fields(service, cluster_spec)
    return Job(
        **add_job_fields(service, fields), suspended=cluster_spec.suspend, managing_controller=service.spec.managed_by
    )


def normalize_ray_job(job: RayJob, fields: RecordFields) -> Job:
    spec, status = job.spec, job.status
    if spec.ray_cluster_spec:
        template = spec.submitter_pod_template or PodTemplate(spec=PodSpec(containers=(_SUBMITTER_CONTAINER,)))
        submitter = (build_pod_set("submitter", template),) if spec.submission_mode == "K8sJobMode" else ()
        fields |= _build_pod_set_fields(job, spec.ray_cluster_spec, spec.submission_mode == "SidecarMode", submitter)
    if status.job_deployment_status in ("Complete", "Failed"):
        fields["outcome"] = "Succeeded" if status.job_status == "SUCCEEDED" else "Failed"
        fields["finished_at"] = convert_time(status.end_time)
    return Job(
        **add_job_fields(job, fields),
        suspended=spec.suspend,
        managing_controller=spec.managed_by,
        deadline_seconds=spec.active_deadline_seconds,
        is_spec_rejected=status.job_deployment_status == "ValidationFailed",
        has_cluster_selector=bool(spec.cluster_selector),
        started_at=convert_time(status.start_time),
    )


_RAY_CLUSTER = build_job_kind("RayCluster", "ray.io", creates_jobs=True, long_running=True)
_RAY_JOB = build_job_kind("RayJob", "ray.io", creates_jobs=True, sensitive_messages=True)
_RAY_SERVICE = build_job_kind("RayService", "ray.io", creates_jobs=True, long_running=True)
INTEGRATIONS: tuple[Integration, ...] = (
    Integration(_RAY_CLUSTER, RayCluster, normalize_ray_cluster),
    Integration(_RAY_JOB, RayJob, normalize_ray_job),
    Integration(_RAY_SERVICE, RayService, normalize_ray_service),
)
