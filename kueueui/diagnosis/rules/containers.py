"""Rules for pods that have a node, but whose containers cannot start or keep crashing."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from kueueui.diagnosis.builder import DiagnosisBuilder
from kueueui.diagnosis.cause_factories import (
    build_cause,
    build_describe_pod_remedy,
    build_ref,
    build_resubmit_remedy,
    quote_message,
)
from kueueui.diagnosis.render.kubectl import build_pod_logs_command
from kueueui.diagnosis.rules.storage import list_claim_refs
from kueueui.diagnosis.state.event_reasons import MOUNT_FAILURE_REASONS, SANDBOX_FAILURE_REASONS
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.formatting import format_amount, format_count, format_quoted_list, join_sentences
from kueueui.records.base import Timestamp
from kueueui.records.jobs import Event
from kueueui.records.pods import ContainerFailure, Pod, WaitingContainer
from kueueui.records.verdict import Cause, Ref, Remedy

_PULL_FAILURE_REASONS = (
    *("ImagePullBackOff", "ErrImagePull", "InvalidImageName", "ErrImageNeverPull"),
    *("RegistryUnavailable", "ImageInspectError", "SignatureValidationFailed"),
)
_SETUP_FAILURE_REASONS = (
    *("CreateContainerConfigError", "CreateContainerError", "RunContainerError"),
    *("PreCreateHookError", "PreStartHookError", "PostStartHookError"),
)
_START_FAILURE_REASONS = ("StartError", "ContainerCannotRun")
_BACKOFF_REASON = "CrashLoopBackOff"
_CREATING_REASONS = ("ContainerCreating", "PodInitializing")
_MISSING_OBJECT = re.compile(r'(?i)\b(secret|configmap)s? "([-.a-z0-9]+)" not found')
_MISSING_KEY = re.compile(r"couldn't find key \S+ in (Secret|ConfigMap) [-a-z0-9]+/([-.a-z0-9]+)")
_PULL_INFRASTRUCTURE_ERROR = re.compile(
    "no space left on device|pull QPS exceeded|toomanyrequests|429 Too Many Requests"
    "|500 Internal Server Error|502 Bad Gateway|503 Service Unavailable|504 Gateway Time"
)
_BARE_PULL_BACKOFF = re.compile(r'Back-off pulling image( "[^"]*")?')  # newer kubelets append the last error
_VOLUME_NAME = re.compile(r'for volume "([^"]+)"')
_DEFINITE_MOUNT_ERROR = re.compile("references non-existent|hostPath type check failed")
# The kubelet retries a mount or a sandbox, and a volume that moves between nodes takes a while to detach.
_SETUP_RETRY_SECONDS = 120
# The kubelet resets its restart backoff for a container that has run this long.
_STABLE_RUN_SECONDS = 600
_MIN_FAILURE_COUNT = 3
_PREFIX = "The job has its quota and a node, but"


def check_containers(builder: DiagnosisBuilder, pods: Sequence[Pod]) -> Iterator[Cause]:
    """Yield at most one cause of each code for the active `pods`."""
    waiting = [(pod, container) for pod in pods for container in pod.waiting_containers]
    if failures := [(pod, container) for pod, container in waiting if _is_pull_failing(builder.store, pod, container)]:
        yield _build_image_pull_cause(failures)
    setup_causes = (
        _build_setup_cause(pod, container) for pod, container in waiting if container.reason in _SETUP_FAILURE_REASONS
    )
    sandbox_causes = (_check_sandbox(builder, pod) for pod in pods if pod.node and pod.phase == "Pending")
    if cause := next(setup_causes, None) or next(filter(None, sandbox_causes), None):
        yield cause
        return
    for pod in pods:
        # The kubelet loses a container's last state when it collects the dead container.
        unexplained = (
            ContainerFailure(item.container, item.reason, exit_code=0)
            for item in pod.waiting_containers
            if item.reason == _BACKOFF_REASON
        )
        for failure in (*pod.failures, *unexplained):
            if _is_crash_looping(builder.store, pod, failure):
                count = failure.restart_count
                yield _build_crash_cause(
                    pod, failure, f"It has restarted {format_count(count, 'time')}." if count else ""
                )
                return


def _is_pull_failing(store: ObjectStore, pod: Pod, container: WaitingContainer) -> bool:
    """The kubelet's own rate limit fails the pulls of pods that start together, and their retries succeed."""
    if container.reason not in _PULL_FAILURE_REASONS:
        return False
    deadline = (pod.started_at or pod.created_at) + _SETUP_RETRY_SECONDS
    return "pull QPS exceeded" not in container.message or store.dependencies.has_passed(deadline)


def _build_image_pull_cause(failures: Sequence[tuple[Pod, WaitingContainer]]) -> Cause:
    pod, waiting = failures[0]
    images = format_quoted_list(dict.fromkeys(container.image for _, container in failures))
    headline = f"the image {images} cannot be pulled"
    is_infrastructure_error = all(_PULL_INFRASTRUCTURE_ERROR.search(item.message) for _, item in failures)
    message = join_sentences(
        f"{_PREFIX} {headline} ({waiting.reason}).",
        "The fault is in the node or the registry, and the node keeps trying."
        if is_infrastructure_error
        else "Check its name and tag, and that the namespace may pull from that registry.",
        not _BARE_PULL_BACKOFF.fullmatch(waiting.message) and quote_message("The node", waiting.message),
    )
    describe_remedy = build_describe_pod_remedy(pod, "See the registry's answer.")
    if is_infrastructure_error:
        return build_cause(
            "image-pull-failing", "admin", headline, message, [build_ref("Node", pod.node)], [describe_remedy]
        )
    remedies = [build_resubmit_remedy("with an image that can be pulled"), describe_remedy]
    return build_cause("image-pull-failing", "submitter", headline, message, (), remedies)


def _check_missing_object(pod: Pod, error: str) -> Cause | None:
    """Return a cause if the kubelet's `error` names a Secret or ConfigMap that is absent, or lacks a key."""
    match = _MISSING_OBJECT.search(error) or _MISSING_KEY.search(error)
    if match is None:
        return None
    ref = build_ref("Secret" if match[1].lower() == "secret" else "ConfigMap", match[2], pod.namespace)
    return _build_missing_object_cause(ref, error, lacks_key=match.re is _MISSING_KEY)


def _build_missing_object_cause(ref: Ref, error: str, lacks_key: bool) -> Cause:
    headline = f'the {ref.kind} "{ref.name}" {"lacks a key that it needs" if lacks_key else "does not exist"}'
    change = "Add the key to" if lacks_key else "Create"
    remedy = Remedy(f'{change} the {ref.kind} in the namespace "{ref.namespace}". The node keeps trying.')
    message = join_sentences(f"{_PREFIX} {headline}.", quote_message("The node", error))
    return replace(build_cause("container-cannot-start", "submitter", headline, message, [ref], [remedy]), culprit=ref)


def _build_setup_cause(pod: Pod, waiting: WaitingContainer) -> Cause:
    if cause := _check_missing_object(pod, waiting.message):
        return cause
    is_config_error = waiting.reason == "CreateContainerConfigError"
    message = join_sentences(
        f'{_PREFIX} the container "{waiting.container}" cannot be set up ({waiting.reason}).',
        quote_message("The node", waiting.message)
        or (is_config_error and "Most often it refers to a Secret or ConfigMap that does not exist."),
    )
    headline = f'the container "{waiting.container}" cannot be started'
    remedy = build_describe_pod_remedy(pod, "See the node's error.")
    return build_cause("container-cannot-start", "submitter", headline, message, remedies=[remedy])


def _check_sandbox(builder: DiagnosisBuilder, pod: Pod) -> Cause | None:
    """Return a cause if the node of the Pending `pod` cannot mount its volumes or create its sandbox."""
    store = builder.store
    # Events outlive the failures that they report.
    is_creating = all(container.reason in _CREATING_REASONS for container in pod.waiting_containers)
    if pod.has_sandbox or pod.running_init_container or pod.failures or not is_creating:
        return None
    events = builder.owner_graph.list_object_events(pod.uid)
    events = [event for event in reversed(events) if event.reason in MOUNT_FAILURE_REASONS | SANDBOX_FAILURE_REASONS]
    for event in events:
        if cause := _check_missing_object(pod, event.message):
            return cause
    # "Unable to attach or mount volumes" only reports the timeout that another Event explains.
    events.sort(key=lambda event: event.message.startswith("Unable to"))
    for event in events:
        is_cache_miss = "failed to sync" in event.message or "not registered" in event.message
        if _DEFINITE_MOUNT_ERROR.search(event.message) or (
            (not is_cache_miss or event.count >= _MIN_FAILURE_COUNT)
            and store.dependencies.has_passed(event.first_seen + _SETUP_RETRY_SECONDS)
        ):
            return _build_sandbox_cause(pod, event)
    return None


def _build_sandbox_cause(pod: Pod, event: Event) -> Cause:
    objects = [build_ref("Node", pod.node)]
    headline = "its node cannot set up the pod"
    if event.reason in MOUNT_FAILURE_REASONS:
        match = _VOLUME_NAME.search(event.message)
        volumes = (volume for volume in pod.volumes if match and volume.name == match[1])
        sources = [build_ref(volume.source_kind, volume.source_name, pod.namespace) for volume in volumes]
        if sources and "references non-existent" in event.message:
            return _build_missing_object_cause(sources[0], event.message, lacks_key=True)
        # For a claim, the message has the name of the PersistentVolume.
        objects[:0] = sources or list_claim_refs(pod)
        headline = "a volume cannot be mounted"
    is_spec_error = _DEFINITE_MOUNT_ERROR.search(event.message) or "Multi-Attach" in event.message
    message = join_sentences(f"{_PREFIX} {headline} ({event.reason}).", quote_message("Kubernetes", event.message))
    remedy = build_describe_pod_remedy(pod, "Fix what the error names. The node keeps trying.")
    return build_cause(
        "container-cannot-start", "submitter" if is_spec_error else "admin", headline, message, objects, [remedy]
    )


def _is_crash_looping(store: ObjectStore, pod: Pod, failure: ContainerFailure) -> bool:
    """A crashing container runs for a moment after each backoff, and must not count as healthy meanwhile."""
    if any(item.container == failure.container and item.reason == _BACKOFF_REASON for item in pod.waiting_containers):
        return True
    return failure.restart_count >= _MIN_FAILURE_COUNT and not _has_recovered(store, failure, failure.restarted_at)


def _has_recovered(store: ObjectStore, failure: ContainerFailure, restarted_at: Timestamp | None) -> bool:
    """Return whether the failed run was long, or the run since `restarted_at` has clearly outlasted it."""
    run_seconds = failure.finished_at - failure.started_at if failure.started_at and failure.finished_at else 0
    if run_seconds >= _STABLE_RUN_SECONDS:
        return True
    return restarted_at is not None and store.dependencies.has_passed(restarted_at + 2 * run_seconds + 30)


def check_failed_pods(
    builder: DiagnosisBuilder, failed_pods: Sequence[Pod], active_pods: Sequence[Pod]
) -> Cause | None:
    """Return a cause if a job that has no successful pod replaces each pod, only for the replacement to fail too."""
    pod_count = sum(pod_set.count for pod_set in builder.pod_sets)
    # The first set of pods has failed only once.
    pod = max(failed_pods, key=lambda pod: pod.created_at)
    first_failed_at = min(max(item.created_at, item.finished_at or 0) for item in failed_pods)
    if len(failed_pods) <= pod_count and pod.created_at <= first_failed_at:
        return None
    running_since = min((pod.created_at for pod in active_pods if pod.phase == "Running"), default=None)
    history = f"{format_count(len(failed_pods), 'pod')} have failed, and none has succeeded."
    if pod.reason:
        if running_since is not None or pod.reason in ("Terminated", "NodeShutdown", "NodeLost", "DeadlineExceeded"):
            return None
        verb = "evicts" if pod.reason == "Evicted" else "rejects"
        message = f'{_PREFIX} the node "{pod.node}" {verb} its pods ({pod.reason}). {history}'
        remedy = build_describe_pod_remedy(pod, "See the node's reason.")
        objects = [build_ref("Node", pod.node)]
        return build_cause("container-cannot-start", "admin", f"its node {verb} its pods", message, objects, [remedy])
    failure = max(pod.failures, key=lambda failure: failure.reason == "OOMKilled", default=None)
    if failure is None or _has_recovered(builder.store, failure, running_since):
        return None
    return _build_crash_cause(pod, failure, history)


def _build_crash_cause(pod: Pod, failure: ContainerFailure, history: str) -> Cause:
    subject = f'the container "{failure.container}"'
    is_previous = pod.phase != "Failed" and bool(failure.restart_count)
    command = build_pod_logs_command(pod.name, failure.container, pod.namespace, is_previous)
    code, remedies = "container-crashing", [Remedy("Read its log.", command)]
    if failure.reason == "OOMKilled":
        containers = (item for item in pod.spec.containers + pod.spec.init_containers if item.name == failure.container)
        limit = next((value for item in containers for name, value in item.limits if name == "memory"), 0)
        headline = f"{subject} keeps running out of memory"
        detail = f"OOMKilled, at its limit of {format_amount('memory', limit)}" if limit else "OOMKilled"
        remedies.insert(0, build_resubmit_remedy(f"with a higher memory request{' and limit' if limit else ''}"))
    elif failure.reason in _START_FAILURE_REASONS:
        code, headline, detail = "container-cannot-start", f"{subject} cannot be started", failure.reason
        remedies = [build_describe_pod_remedy(pod, "See the error. Most often the image lacks the command.")]
    elif failure.exit_code or failure.reason == _BACKOFF_REASON:
        headline = f"{subject} keeps crashing"
        detail = f"exit code {failure.exit_code}" if failure.exit_code else failure.reason
    else:
        headline, detail = f"{subject} keeps exiting, and is restarted", "exit code 0"
        remedies.append(build_resubmit_remedy("with a command that keeps running, or another restartPolicy"))
    return build_cause(
        code, "submitter", headline, join_sentences(f"{_PREFIX} {headline} ({detail}).", history), (), remedies
    )
