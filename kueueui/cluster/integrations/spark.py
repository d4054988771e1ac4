"""The Spark operator's SparkApplication."""

import re

import msgspec
from msgspec.structs import force_setattr

from kueueui.cluster.integrations.base import Integration, add_job_fields, build_job_kind
from kueueui.cluster.normalize.metadata import RecordFields, convert_time
from kueueui.cluster.normalize.pods import build_pod_set
from kueueui.cluster.schema.base import ApiObject, ApiStruct, Int32, Int64, Quantities, Quantity, TemplateMeta, Time
from kueueui.cluster.schema.pods import CommonPodFields, Container, PodSpec, PodTemplate, ResourceRequirements
from kueueui.records.jobs import Job
from kueueui.records.pods import PodSet

_OUTCOMES = {"COMPLETED": "Succeeded", "FAILED": "Failed", "SUBMISSION_FAILED": "Failed"}
_DEFAULT_MEMORY = "1g"  # set by the operator's webhook


class GpuSpec(ApiStruct, frozen=True):
    name: str = ""
    quantity: Int64 = 0


class SparkPodSpec(CommonPodFields, frozen=True):
    """The spec of the driver or of the executors."""

    instances: Int32 | None = None
    core_request: Quantity | None = None
    core_limit: Quantity | None = None
    memory: str | None = None
    memory_limit: str | None = None
    gpu: GpuSpec = GpuSpec()
    sidecars: tuple[Container, ...] = ()
    template: PodTemplate = PodTemplate()
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}

    def __post_init__(self) -> None:
        # TemplateMeta redacts the annotation values.
        force_setattr(self, "annotations", TemplateMeta(annotations=self.annotations).annotations)


class SparkConf(ApiStruct, frozen=True):
    """The properties that suppress one of the operator's defaults. Other properties can hold secrets."""

    driver_memory: str | None = msgspec.field(default=None, name="spark.driver.memory")
    executor_memory: str | None = msgspec.field(default=None, name="spark.executor.memory")
    executor_instances: str = msgspec.field(default="", name="spark.executor.instances")


class DynamicAllocation(ApiStruct, frozen=True):
    enabled: bool = False


class SparkApplicationSpec(ApiStruct, frozen=True):
    spark_conf: SparkConf = SparkConf()
    dynamic_allocation: DynamicAllocation = DynamicAllocation()
    image: str = ""
    driver: SparkPodSpec = SparkPodSpec()
    executor: SparkPodSpec = SparkPodSpec()
    suspend: bool = False


class ApplicationState(ApiStruct, frozen=True):
    state: str = ""


class SparkApplicationStatus(ApiStruct, frozen=True):
    application_state: ApplicationState = ApplicationState()
    termination_time: Time = None


class SparkApplication(ApiObject, frozen=True):
    spec: SparkApplicationSpec = SparkApplicationSpec()
    status: SparkApplicationStatus = SparkApplicationStatus()


def _build_quantities(cpu: Quantity | None, jvm_memory: str | None) -> Quantities:
    """JVM memory units are binary, so `jvm_memory` "2g" becomes "2Gi"."""
    memory = jvm_memory and re.sub("([kmgtp])b?$", lambda unit: unit[1].upper() + "i", jvm_memory)
    return {resource: quantity for resource, quantity in (("cpu", cpu), ("memory", memory)) if quantity is not None}


def _build_role_pod_set(name: str, role: SparkPodSpec, image: str, count: int, conf_memory: str | None) -> PodSet:
    """Kueue counts `coreRequest` and `memory`, and ignores `cores` and the memory overhead."""
    memory = role.memory or (_DEFAULT_MEMORY if conf_memory is None else None)
    gpus = {role.gpu.name: role.gpu.quantity} if role.gpu.name and role.gpu.quantity > 0 else {}
    resources = ResourceRequirements(
        requests=_build_quantities(role.core_request, memory),
        limits=_build_quantities(role.core_limit, role.memory_limit) | gpus,
    )
    spec = PodSpec(
        containers=(Container(f"spark-kubernetes-{name}", image, resources), *role.sidecars),
        init_containers=role.init_containers,
        priority_class_name=role.priority_class_name,
        node_selector=role.node_selector,
        affinity=role.affinity,
        tolerations=role.tolerations,
    )
    metadata = TemplateMeta(
        labels=role.template.metadata.labels | role.labels,
        annotations=role.template.metadata.annotations | role.annotations,
    )
    return build_pod_set(name, PodTemplate(metadata, spec), count)


def normalize_spark_application(application: SparkApplication, fields: RecordFields) -> Job:
    spec, status = application.spec, application.status
    outcome = _OUTCOMES.get(status.application_state.state, "")
    conf, executor_count = spec.spark_conf, spec.executor.instances
    if executor_count is None:  # the operator's webhook sets 1, unless the count is configured elsewhere
        executor_count = 0 if conf.executor_instances or spec.dynamic_allocation.enabled else 1
    return Job(
        **add_job_fields(application, fields),
        suspended=spec.suspend,
        pod_sets=(
            _build_role_pod_set("driver", spec.driver, spec.image, 1, conf.driver_memory),
            _build_role_pod_set("executor", spec.executor, spec.image, executor_count, conf.executor_memory),
        ),
        outcome=outcome,
        finished_at=convert_time(status.termination_time) if outcome else None,
    )


INTEGRATIONS: tuple[Integration, ...] = (
    Integration(
        build_job_kind("SparkApplication", "sparkoperator.k8s.io", short_names=("sparkapp",), sensitive_messages=True),
        SparkApplication,
        normalize_spark_application,
    ),
)
