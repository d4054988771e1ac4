"""Rules for jobs for which Kueue creates no Workload. Missing priority classes are handled in `priority`."""

from collections.abc import Iterator

from kueueui.diagnosis.cause_factories import build_cause, build_record_ref, build_ref, build_touch_remedy
from kueueui.diagnosis.render.kubectl import (
    WORKLOAD_RESOURCE,
    build_kubectl_command,
    build_label_command,
    build_select_command,
)
from kueueui.diagnosis.state.object_store import ASSUMED_CONFIG, ObjectStore
from kueueui.diagnosis.state.owner_graph import (
    ADMISSION_GATE,
    PREBUILT_WORKLOAD_KEY,
    DiagnosisTarget,
    get_controller,
    get_label_or_annotation,
)
from kueueui.formatting import format_count, format_list, format_quoted_list, format_selector, join_sentences
from kueueui.records.base import KUEUE_PREFIX, POD_GROUP_NAME_KEY, QUEUE_LABEL, Requirement, Selector, find_condition
from kueueui.records.cluster_config import Namespace
from kueueui.records.jobs import Job, Workload
from kueueui.records.pods import Pod
from kueueui.records.verdict import Cause, Note, Ref, Remedy
from kueueui.scheduler.label_matching import find_unmet_requirements
from kueueui.scheduler.releases import LATEST_RELEASE, Feature, parse_release

NAMESPACE_NAME_LABEL = "kubernetes.io/metadata.name"
GROUP_SIZE_ANNOTATION = KUEUE_PREFIX + "pod-group-total-count"
POD_BASED_FRAMEWORKS = ("deployment", "statefulset", "leaderworkerset.x-k8s.io/leaderworkerset")
_NO_END = 999
# By kind: the minor releases whose published configuration enables it.
_SHIPPED_RELEASES = {
    **dict.fromkeys(("JobSet", "MPIJob", "RayCluster", "RayJob"), range(_NO_END)),
    **dict.fromkeys(("PaddleJob", "PyTorchJob", "TFJob", "XGBoostJob"), range(19)),
    "AppWrapper": range(11, _NO_END),
    "JAXJob": range(12, 19),
    "TrainJob": range(14, _NO_END),
    "RayService": range(17, _NO_END),
}


def get_namespace_labels(store: ObjectStore, name: str) -> dict[str, str]:
    namespace = store.get_object(Namespace, name)
    return {**(namespace.labels if namespace else {}), NAMESPACE_NAME_LABEL: name}


def find_unmet_managed_requirements(store: ObjectStore, namespace: str) -> Selector:
    """Return the requirements of managedJobsNamespaceSelector that `namespace` does not meet."""
    config = store.config
    selector = config.namespace_selector
    if selector is None:
        selector = (Requirement(NAMESPACE_NAME_LABEL, "NotIn", ("kube-system", config.namespace)),)
    return find_unmet_requirements(selector, get_namespace_labels(store, namespace))


def is_excluded_by_pod_options(store: ObjectStore, pod: Pod) -> bool:
    """Return whether `pod` is known to fail a selector of integrations.podOptions, so that Kueue does not gate it."""
    config = store.config
    is_excluded = find_unmet_requirements(config.pod_selector or (), pod.labels) or (
        config.pod_namespace_selector
        and not store.get_coverage_gap("Namespace", pod.namespace)
        and find_unmet_requirements(config.pod_namespace_selector, get_namespace_labels(store, pod.namespace))
    )
    return bool(is_excluded) and not store.has_feature(Feature.IGNORE_POD_OPTIONS)


def is_integration_enabled(store: ObjectStore, record: Job | Pod) -> bool:
    config = store.config
    if config is ASSUMED_CONFIG and (isinstance(record, Pod) or record.framework):
        return _has_workloads_of_kind(store, record) or _is_integration_shipped(store, record)
    if isinstance(record, Pod):
        return any(name in config.frameworks for name in ("pod", *POD_BASED_FRAMEWORKS))
    external_kinds = (framework.partition(".")[0] for framework in config.external_frameworks)
    # A custom kind may have its own controller, which Kueue's configuration does not list.
    return not record.framework or record.framework in config.frameworks or record.kind in external_kinds


def _has_workloads_of_kind(store: ObjectStore, record: Job | Pod) -> bool:
    """Return whether Kueue has made a Workload for an object like `record`. Pods own those of a Deployment."""
    if isinstance(record, Job) and record.framework == "batch/job":
        return False  # enabled in every default configuration, so the job need not depend on other Workloads
    kinds = ("Pod", "StatefulSet", "LeaderWorkerSet") if record.kind in ("Pod", "Deployment") else (record.kind,)
    return any(store.get_derived(("has workloads", kind)) for kind in kinds)


def _is_integration_shipped(store: ObjectStore, record: Job | Pod) -> bool:
    if isinstance(record, Pod) or record.framework in POD_BASED_FRAMEWORKS:
        return store.has_feature(Feature.POD_INTEGRATION_IN_DEFAULT_CONFIG)
    if record.framework == "batch/job":
        return True
    release = store.release_rules.release
    newest = parse_release(release.version) or LATEST_RELEASE
    # If the release is not known, any that may be running counts.
    possible_minors = range((parse_release(release.oldest_version) or newest)[0], newest[0] + 1)
    return any(minor in _SHIPPED_RELEASES.get(record.kind, ()) for minor in possible_minors)


def build_assumed_integration_note(store: ObjectStore, record: Job | Pod) -> Note | None:
    """Return a note on how `is_integration_enabled` decided, if Kueue's configuration was not read."""
    if store.config is not ASSUMED_CONFIG or (isinstance(record, Job) and record.framework in ("", "batch/job")):
        return None
    if _has_workloads_of_kind(store, record):
        assumption = f"manage each {record.kind}, since it has made Workloads for that kind"
    elif _is_integration_shipped(store, record):
        assumption = f"manage each {record.kind}, as the configuration that its release ships does"
    elif isinstance(record, Pod) or record.framework in POD_BASED_FRAMEWORKS:
        assumption = f"ignore each {record.kind}, as the configuration that its release ships does"
    else:
        return None
    return Note("assumed-defaults", f"Kueue's configuration was not read. Kueue is assumed to {assumption}.")


def format_namespace_requirements(requirements: Selector) -> str:
    """Format `requirements`, omitting the values of those on the name: they list other tenants' namespaces."""
    label_requirements = tuple(requirement for requirement in requirements if requirement.key != NAMESPACE_NAME_LABEL)
    name_text = "another name" if label_requirements != requirements else ""
    return format_list(filter(None, (name_text, format_selector(label_requirements))))


def build_label_namespace_remedy(namespace: str, requirements: Selector) -> Remedy | None:
    """Build a remedy that labels `namespace` to meet `requirements`, or return None if labeling cannot."""
    labels: dict[str, str | None] = {}
    for requirement in requirements:
        if requirement.key == NAMESPACE_NAME_LABEL:
            return None
        if requirement.operator in ("In", "Exists"):
            labels[requirement.key] = next(iter(requirement.values), "true")
        elif requirement.operator in ("NotIn", "DoesNotExist"):
            labels[requirement.key] = None
        else:
            return None
    return Remedy(
        "Give the namespace the labels that are asked for.", build_label_command("namespace", [namespace], labels)
    )


def check_job_managed(store: ObjectStore, target: DiagnosisTarget, record: Job | Pod) -> Iterator[Cause]:
    """Yield the causes for which Kueue ignores the job: a disabled integration or an unmanaged namespace."""
    if isinstance(record, Pod) and ADMISSION_GATE in record.spec.gates:
        return
    kind, config_ref, edit_command = record.kind, _build_config_ref(store), _build_edit_config_command(store)
    if not is_integration_enabled(store, record):
        framework = record.framework if isinstance(record, Job) else "pod"
        yield build_cause(
            "integration-disabled",
            "admin",
            f"Kueue is not set up to manage {kind} objects",
            f'Kueue ignores every {kind}: "{framework}" is not among integrations.frameworks in its configuration.',
            [config_ref],
            [Remedy(f'Add "{framework}" to integrations.frameworks, then restart Kueue.', edit_command)],
        )
    elif isinstance(record, Pod) and is_excluded_by_pod_options(store, record):
        yield build_cause(
            "integration-disabled",
            "admin",
            "Kueue's integrations.podOptions exclude this pod",
            "Kueue ignores this pod: it fails the podSelector or the namespaceSelector of integrations.podOptions.",
            [config_ref],
            [Remedy("Change integrations.podOptions, restart Kueue, and create the pod again.", edit_command)],
        )
    if cause := check_namespace_managed(store, target, record):
        yield cause


def check_namespace_managed(store: ObjectStore, target: DiagnosisTarget, record: Job | Pod) -> Cause | None:
    """Return a cause if Kueue ignores `record` because its namespace fails managedJobsNamespaceSelector."""
    namespace = record.namespace
    if not (unmet_requirements := find_unmet_managed_requirements(store, namespace)) or not (
        record.kind == "Pod"
        or QUEUE_LABEL not in record.labels
        or store.has_feature(Feature.NAMESPACE_SELECTOR_ALWAYS_RESPECTED)
    ):
        return None
    return build_cause(
        "namespace-not-managed",
        "admin",
        f'Kueue ignores jobs in the namespace "{namespace}"',
        f"Kueue manages only namespaces with {format_namespace_requirements(unmet_requirements)} (its "
        f'managedJobsNamespaceSelector), and "{namespace}" is not one of them.',
        [build_ref("Namespace", namespace)],
        [
            build_label_namespace_remedy(namespace, unmet_requirements)
            or Remedy("Change managedJobsNamespaceSelector.", _build_edit_config_command(store)),
            build_touch_remedy(target, "Then make Kueue retry the job."),
        ],
    )


def _build_config_ref(store: ObjectStore) -> Ref:
    config = store.config
    return build_record_ref(config) if config is not ASSUMED_CONFIG else build_ref("ConfigMap", "kueue-manager-config")


def _build_edit_config_command(store: ObjectStore) -> str | None:
    return build_kubectl_command("edit", "configmap", _build_config_ref(store).name, namespace=store.config.namespace)


def check_prebuilt_workload(store: ObjectStore, record: Job | Pod) -> Cause | None:
    """Return a cause if the prebuilt Workload that `record` names is missing or has another controller."""
    name = get_label_or_annotation(record, PREBUILT_WORKLOAD_KEY)
    if not name:
        return None
    workload = store.get_object(Workload, name, record.namespace)
    owner = get_controller(workload) if workload else None
    if workload and not owner:
        return None
    problem = f'belongs to the {owner.kind} "{owner.name}"' if owner else "does not exist"
    return build_cause(
        "prebuilt-workload-missing",
        "submitter",
        f'the prebuilt Workload "{name}" that it asks for {problem}',
        f'Its {PREBUILT_WORKLOAD_KEY} names the Workload "{name}", '
        f"which {problem}. Kueue does not make a Workload for such a job.",
        [build_ref("Workload", name, record.namespace)],
        [Remedy(f"Create that Workload, or submit the job again without {PREBUILT_WORKLOAD_KEY}.")],
    )


def get_group_size(pod: Pod) -> int | None:
    size = pod.annotations.get(GROUP_SIZE_ANNOTATION, "")
    return int(size) if size.isdecimal() else None


def has_fast_admission(pod: Pod) -> bool:
    return pod.annotations.get(KUEUE_PREFIX + "pod-group-fast-admission") == "true"


def check_pod_group(target: DiagnosisTarget) -> Cause | None:
    """Return a cause if the pod group is incomplete, or its pods disagree on the size or the queue."""
    first_pod = target.queued_pods[0]
    group_name = get_label_or_annotation(first_pod, POD_GROUP_NAME_KEY)
    if not group_name:
        return None
    runnable_pods = [
        pod for pod in target.queued_pods if pod.phase != "Failed" and not (pod.terminating and not pod.node)
    ]
    sizes = sorted({pod.annotations.get(GROUP_SIZE_ANNOTATION, "") for pod in target.queued_pods})
    queues = sorted({pod.labels.get(QUEUE_LABEL, "") for pod in target.queued_pods})
    group_size = get_group_size(first_pod)
    if len(sizes) > 1 or group_size is None:
        problem = f"do not agree on how many they are: {GROUP_SIZE_ANNOTATION} is {format_quoted_list(sizes)}"
        remedy_text = f"Create the pods again with one number in {GROUP_SIZE_ANNOTATION}."
    elif len(queues) > 1:
        problem = f"name different queues: {format_quoted_list(queues)}"
        remedy_text = f"Give every pod the same {QUEUE_LABEL} label."
    elif len(runnable_pods) < group_size and not has_fast_admission(first_pod):
        problem = f"are not all there: {len(runnable_pods):,} of {group_size:,} exist"
        missing_pods = format_count(group_size - len(runnable_pods), "more pod")
        remedy_text = f"Create {missing_pods} with the label {POD_GROUP_NAME_KEY}={group_name}."
    else:
        return None
    list_command = build_select_command("pods", POD_GROUP_NAME_KEY, group_name, first_pod.namespace)
    return build_cause(
        "pod-group-incomplete",
        "submitter",
        f'the pods of the group "{group_name}" {problem}',
        join_sentences(
            f'The pods of the group "{group_name}" {problem}.', "Kueue queues a group only when it is complete."
        ),
        map(build_record_ref, target.queued_pods[:20]),
        [
            Remedy(remedy_text),
            Remedy("List the pods that the group has.", list_command)
            if POD_GROUP_NAME_KEY in first_pod.labels
            else None,
        ],
    )


def check_replacement_pods(target: DiagnosisTarget, workload: Workload) -> Cause | None:
    """Return a cause if the pod group's WaitingForReplacementPods condition is true.

    Kueue deletes the pods of a group that it evicts, and recreates neither those nor failed pods.
    """
    condition = find_condition(workload.conditions, "WaitingForReplacementPods")
    if not condition or not condition.status:
        return None
    has_controller = target.ref.kind != "Pod" or any(map(get_controller, target.queued_pods))
    detail = (
        "have failed or are gone" if condition.reason == "PodsFailed" else f"were evicted by Kueue ({condition.reason})"
    )
    recreate = Remedy("Create those pods again, with new names and the same labels and annotations.")
    delete_command = build_kubectl_command("delete", WORKLOAD_RESOURCE, workload.name, namespace=workload.namespace)
    return build_cause(
        "pod-group-incomplete",
        "nobody" if has_controller else "submitter",
        f'pods of the group "{workload.name}" have ended and must be replaced',
        join_sentences(
            f'Pods of the group "{workload.name}" {detail}, and it cannot go on without new ones.',
            "Their controller should create them." if has_controller else "No controller creates them.",
            workload.admission is not None and "It keeps its quota meanwhile.",
        ),
        map(build_record_ref, target.queued_pods),
        [] if has_controller else [recreate, Remedy("Or end the group by deleting its Workload.", delete_command)],
    )
