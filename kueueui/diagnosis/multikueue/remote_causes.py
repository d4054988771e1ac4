"""Converts a worker's causes for the users of the manager, who may see nothing on the worker but their own job."""

import re

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_cause, build_ref
from kueueui.diagnosis.render.kubectl import add_context
from kueueui.diagnosis.render.redaction import REDACTED_JOB, redact_other_namespaces, redact_queue_suggestion
from kueueui.diagnosis.rules.priority import POD_PRIORITY_CLASS_KIND
from kueueui.diagnosis.state.owner_graph import CLUSTER_CONFIG_KINDS
from kueueui.records.verdict import Cause, Ref, Remedy

_MUTATION = re.compile(r"kubectl (?:-n \S+ )?(?:annotate|delete|edit|label|patch|scale|set) ([a-z]+)")
_CONFIG_RESOURCES = frozenset(kind.lower() for kind in CLUSTER_CONFIG_KINDS)
_CONFIG_ACTIONS = ("create-local-queue", "create-priority-class", "resume-queue")
_CLUSTER_SEPARATOR = "@"


def changes_job(remedy: Remedy) -> bool:
    """Return whether `remedy` writes to a job, a pod or a Workload. The manager undoes such a write to a copy."""
    if remedy.action and remedy.action.name not in _CONFIG_ACTIONS:
        return True
    return not _CONFIG_RESOURCES.issuperset(_MUTATION.findall(remedy.command or ""))


def parse_culprit_cluster(culprit: Ref) -> str:
    """Return the worker that `culprit` is on, or "" for an object of the job's own cluster."""
    return culprit.kind.partition(_CLUSTER_SEPARATOR)[2]


def _hide_other_objects(cause: Cause) -> Cause:
    """Remove the jobs, pods and near matches that `cause` refers to: every namespaced object but its culprit."""
    hidden = [ref for ref in cause.objects if ref.namespace and ref != cause.culprit]
    message, remedies = cause.message, cause.remedies
    for ref in hidden:
        if (suggestion := f' Did you mean "{ref.name}"?') in message:
            message = message.replace(suggestion, "")
            remedies = tuple(remedy for remedy in remedies if f'"{ref.name}"' not in remedy.text)
    objects = tuple(ref for ref in cause.objects if ref not in hidden)
    return replace(cause, message=message, objects=objects, remedies=remedies)


def attribute_to_worker(cause: Cause, worker: str) -> Cause:
    """Return `cause`, which holds on `worker`, with that worker in its text, its commands and its culprit's kind."""
    cause = _hide_other_objects(redact_queue_suggestion(cause))
    culprit = cause.culprit
    if culprit and (rebuild := _MISSING_OBJECT_CAUSES.get(cause.code)):
        cause = rebuild(culprit)
    message = redact_other_namespaces(cause.message, namespace="").replace(REDACTED_JOB, "another job")
    return replace(
        cause,
        cluster=worker,
        headline=f'on the worker "{worker}", {cause.headline}',
        message=f'On the worker "{worker}": {message}',
        # The console acts only on the manager, so no remedy keeps its action.
        remedies=tuple(
            Remedy(remedy.text, add_context(remedy.command, worker))
            for remedy in cause.remedies
            if not changes_job(remedy)
        ),
        # The manager may have an object of the same kind and name, and fixing that one would not help.
        culprit=culprit and replace(culprit, kind=f"{culprit.kind}{_CLUSTER_SEPARATOR}{worker}"),
    )


def build_namespace_missing_cause(namespace: str) -> Cause:
    return build_cause(
        "worker-namespace-missing",
        "admin",
        f'there is no namespace "{namespace}"',
        f'There is no namespace "{namespace}", so the manager cannot copy the job there. Only the log of the '
        "manager's Kueue shows that error.",
        [build_ref("Namespace", namespace)],
        [Remedy("Create the namespace on the worker.")],
    )


def build_queue_missing_cause(queue: Ref) -> Cause:
    return build_cause(
        "local-queue-missing",
        "admin",
        f'there is no queue named "{queue.name}" in its namespace',
        f'The namespace "{queue.namespace}" has no LocalQueue "{queue.name}". A worker needs a LocalQueue of the same '
        "name as the manager's.",
        [queue],
        [Remedy(f'Create the LocalQueue "{queue.name}" on the worker, leading to one of its ClusterQueues.')],
    )


def build_class_missing_cause(priority_class: Ref) -> Cause:
    return build_cause(
        "priority-class-missing",
        "admin",
        f'there is no pod priority class named "{priority_class.name}"',
        f'The job asks for the {POD_PRIORITY_CLASS_KIND} "{priority_class.name}" (priorityClassName), which does not '
        "exist there, so Kubernetes refuses to create its pods.",
        [priority_class],
        [Remedy(f'Create the {POD_PRIORITY_CLASS_KIND} "{priority_class.name}" on the worker.')],
    )


# The usual text of these causes lists the worker's other queues and classes, and suggests changing the job.
_MISSING_OBJECT_CAUSES = {
    "local-queue-missing": build_queue_missing_cause,
    "priority-class-missing": build_class_missing_cause,
}
