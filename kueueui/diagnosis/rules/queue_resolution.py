"""Resolves a LocalQueue to its ClusterQueue, and checks that both can admit Workloads."""

from collections.abc import Iterator
from typing import NamedTuple

from kueueui.diagnosis.cause_factories import build_cause, build_record_ref, build_ref
from kueueui.diagnosis.multikueue.connections import list_connection_causes
from kueueui.diagnosis.render.kubectl import (
    build_create_command,
    build_kubectl_command,
    build_patch_command,
    build_touch_command,
)
from kueueui.diagnosis.render.suggestions import find_close_match
from kueueui.diagnosis.rules.admission_check_status import get_active_condition
from kueueui.diagnosis.rules.workload_creation import (
    build_label_namespace_remedy,
    format_namespace_requirements,
    get_namespace_labels,
)
from kueueui.diagnosis.state.object_store import ObjectStore, memoize_rule
from kueueui.formatting import format_list, format_quoted_list, join_sentences
from kueueui.records.base import Condition, Record
from kueueui.records.multikueue import MULTIKUEUE_CONTROLLER
from kueueui.records.queues import (
    PROVISIONING_CONTROLLER,
    AdmissionCheck,
    ClusterQueue,
    Cohort,
    LocalQueue,
    ResourceFlavor,
    Topology,
)
from kueueui.records.verdict import Action, Cause, Remedy
from kueueui.scheduler.label_matching import find_unmet_requirements, is_object_name
from kueueui.scheduler.releases import Feature, get_kueue_api_version
from kueueui.scheduler.resource_node import MAX_COHORT_DEPTH

# Cause codes by reason of a ClusterQueue's Active condition. The rules recompute these, as the condition can be stale.
INACTIVE_REASON_CODES = {
    "Stopped": "cluster-queue-stopped",
    "FlavorNotFound": "flavor-missing",
    "AdmissionCheckNotFound": "admission-check-missing",
    "AdmissionCheckInactive": "admission-check-inactive",
    "CheckNotFoundOrInactive": "admission-check-inactive",
    "TopologyNotFound": "topology-missing",
}


class QueueResolution(NamedTuple):
    local_queue: LocalQueue
    cluster_queue: ClusterQueue | None
    causes: tuple[Cause, ...]
    namespace_allowed: bool = True  # the ClusterQueue's namespaceSelector matches the namespace


@memoize_rule
def resolve_queue(store: ObjectStore, namespace: str, name: str) -> QueueResolution | None:
    """Resolve the LocalQueue `name`, or return None if it does not exist."""
    local_queue = store.get_object(LocalQueue, name, namespace)
    if local_queue is None:
        return None
    stop_causes = (_build_stopped_cause(local_queue),) if local_queue.stop_policy != "None" else ()
    queue = store.get_object(ClusterQueue, local_queue.cluster_queue)
    if queue is None:
        return QueueResolution(local_queue, None, (*stop_causes, build_cluster_queue_missing_cause(store, local_queue)))
    namespace_cause = _check_namespace_selector(store, queue, namespace)
    causes = (*stop_causes, *check_cluster_queue(store, queue.name), *([namespace_cause] if namespace_cause else ()))
    return QueueResolution(local_queue, queue, causes, namespace_cause is None)


def _build_stopped_cause(queue: LocalQueue | ClusterQueue) -> Cause:
    kind, is_local = queue.kind, isinstance(queue, LocalQueue)
    queue_text = f'its queue "{queue.name}"' if is_local else f'the ClusterQueue "{queue.name}" behind its queue'
    resume_command = build_patch_command(kind.lower(), queue.name, {"spec": {"stopPolicy": "None"}}, queue.namespace)
    action = Action(
        "resume-queue", {"kind": kind, "name": queue.name} | ({"namespace": queue.namespace} if is_local else {})
    )
    return build_cause(
        "local-queue-stopped" if is_local else "cluster-queue-stopped",
        "admin",
        f"{queue_text} is on hold",
        join_sentences(
            f'Someone has put the {kind} "{queue.name}" on hold (stopPolicy: {queue.stop_policy}),',
            "so it starts no jobs.",
            queue.stop_policy == "HoldAndDrain" and "The jobs that were running in it have been evicted.",
        ),
        [build_record_ref(queue)],
        [Remedy("Resume the queue, if the reason for the hold no longer applies.", resume_command, action)],
    )


def _suggest_name(store: ObjectStore, record_type: type[Record], name: str) -> tuple[str | None, str]:
    """Return the existing name closest to `name` and a sentence that suggests it, or (None, "")."""
    close_match = find_close_match(name, (record.name for record in store.list_objects(record_type)))
    return close_match, f'Was "{close_match}" meant?' if close_match else ""


def build_cluster_queue_missing_cause(store: ObjectStore, local_queue: LocalQueue) -> Cause:
    name = local_queue.cluster_queue
    close_match, hint = _suggest_name(store, ClusterQueue, name)
    replacement = f'"{close_match}"' if close_match else "one that exists"
    recreate_text = f"Delete the LocalQueue and create it again for {replacement}"
    return build_cause(
        "cluster-queue-missing",
        "admin",
        f'its queue leads to a ClusterQueue "{name}" that does not exist',
        join_sentences(
            f'The LocalQueue "{local_queue.name}" takes its quota from the ClusterQueue "{name}",',
            "which does not exist.",
            hint,
        ),
        [
            build_ref("ClusterQueue", name),
            build_ref("ClusterQueue", close_match) if close_match else None,
            build_record_ref(local_queue),
        ],
        [
            None
            if close_match or not name
            else Remedy(f'Create the ClusterQueue "{name}" with the quota that it should have.'),
            Remedy(f"{recreate_text}; its spec.clusterQueue cannot be changed."),
        ],
    )


def accepts_namespace(store: ObjectStore, queue_name: str, namespace: str) -> bool:
    """Return whether the ClusterQueue exists and its namespaceSelector matches `namespace`."""
    queue = store.get_object(ClusterQueue, queue_name)
    return queue is not None and _check_namespace_selector(store, queue, namespace) is None


def _check_namespace_selector(store: ObjectStore, queue: ClusterQueue, namespace: str) -> Cause | None:
    selector = queue.namespace_selector
    if selector is None:
        explanation = "It has no namespaceSelector, and Kueue takes that to mean no namespace at all."
        command = build_patch_command("clusterqueue", queue.name, {"spec": {"namespaceSelector": {}}})
        remedy: Remedy | None = Remedy("Open the ClusterQueue to every namespace that has a queue for it.", command)
    elif selector and (unmet_requirements := find_unmet_requirements(selector, get_namespace_labels(store, namespace))):
        explanation = (
            f"Its namespaceSelector takes only namespaces with {format_namespace_requirements(unmet_requirements)}."
        )
        remedy = build_label_namespace_remedy(namespace, unmet_requirements)
    else:
        return None
    edit_remedy = Remedy("Widen the selector.", build_kubectl_command("edit", "clusterqueue", queue.name))
    return build_cause(
        "namespace-not-allowed",
        "admin",
        f'the ClusterQueue "{queue.name}" does not take jobs from its namespace',
        f'The ClusterQueue "{queue.name}" does not take jobs from "{namespace}". {explanation}',
        [build_record_ref(queue), build_ref("Namespace", namespace) if selector else None],
        [remedy or edit_remedy],
    )


@memoize_rule
def is_topology_enabled(store: ObjectStore) -> bool:
    return Feature.TOPOLOGY_AWARE_SCHEDULING in store.features


def list_flavor_names(queue: ClusterQueue | Cohort) -> list[str]:
    return list(dict.fromkeys(flavor_quotas.flavor for group in queue.groups for flavor_quotas in group.flavors))


@memoize_rule
def check_cluster_queue(store: ObjectStore, name: str) -> tuple[Cause, ...]:
    """Return the causes for which the ClusterQueue `name` admits no Workloads."""
    queue = store.get_object(ClusterQueue, name)
    if queue is None:
        return ()
    causes = [*_check_references(store, queue)]
    if queue.stop_policy != "None":
        causes.append(_build_stopped_cause(queue))
    if cycle := store.get_cohort_cycle(name):
        causes.append(build_cohort_cycle_cause(store, cycle, name))
    active, detail = queue.active, ""
    if queue.terminating:
        detail = "it is being deleted"
    elif active and active.status is False and active.reason not in INACTIVE_REASON_CODES and not causes:
        detail = f"Kueue says: {active.message or active.reason}"
    elif not (active and active.status):
        detail = _describe_check_conflict(store, queue)
    if detail:
        headline = f'the ClusterQueue "{name}" is not taking jobs'
        message = f'The ClusterQueue "{name}" starts no jobs; {detail.rstrip(".")}.'
        remedy = Remedy("Look at the ClusterQueue.", build_kubectl_command("describe", "clusterqueue", name))
        causes.append(
            build_cause("cluster-queue-inactive", "admin", headline, message, [build_record_ref(queue)], [remedy])
        )
    return tuple(causes)


def _describe_check_conflict(store: ObjectStore, queue: ClusterQueue) -> str:
    """Return why Kueue's `updateQueueStatus` rejects the combination of checks of `queue`, or "" if it does not."""
    checks = ((rule, store.get_object(AdmissionCheck, rule.name)) for rule in queue.checks)
    controllers = {rule: check.controller for rule, check in checks if check}
    rules = [rule for rule, controller in controllers.items() if controller == MULTIKUEUE_CONTROLLER]
    if not rules:
        return ""
    rule = rules[0]
    if len(names := sorted({item.name for item in rules})) > 1:
        return f"it has the MultiKueue checks {format_quoted_list(names)}, and Kueue allows only one"
    if rule.flavors and set(rule.flavors) != set(list_flavor_names(queue)):
        return f'the MultiKueue check "{rule.name}" must apply to all of its flavors, but onFlavors differs from them'
    if PROVISIONING_CONTROLLER in controllers.values() and store.has_feature(Feature.MULTIKUEUE_EXCLUDES_PROVISIONING):
        return f'the MultiKueue check "{rule.name}" cannot be combined with a ProvisioningRequest check'
    return ""


def _check_references(store: ObjectStore, queue: ClusterQueue) -> Iterator[Cause]:
    """Yield causes for missing flavors, Topologies and AdmissionChecks, and for inactive AdmissionChecks."""
    api_version = get_kueue_api_version(store.features)
    should_check_topology = is_topology_enabled(store) or (queue.active and queue.active.reason == "TopologyNotFound")

    def build_missing_cause(
        code: str, record_type: type[Record], name: str, usage_text: str, remedy: Remedy, referrer: Record
    ) -> Cause:
        kind = record_type.__name__
        close_match, hint = _suggest_name(store, record_type, name)
        rename_remedy = Remedy(
            f'Change "{name}" to "{close_match}".', build_kubectl_command("edit", referrer.kind.lower(), referrer.name)
        )
        return build_cause(
            code,
            "admin",
            f'the ClusterQueue "{queue.name}" depends on the {kind} "{name}", which does not exist',
            join_sentences(
                f'The ClusterQueue "{queue.name}" {usage_text}, and there is no {kind} "{name}".',
                "That stops every job in the queue, even those that would not use it.",
                hint,
            ),
            [
                build_ref(kind, name),
                build_ref(kind, close_match) if close_match else None,
                build_record_ref(referrer),
                build_record_ref(queue),
            ],
            [rename_remedy if close_match else None, remedy if is_object_name(name) else None],
        )

    for name in list_flavor_names(queue):
        flavor = store.get_object(ResourceFlavor, name)
        if flavor is None:
            text = "Create the flavor. Add spec.nodeLabels if it stands for particular nodes."
            create_remedy = Remedy(text, build_create_command(api_version, "ResourceFlavor", name))
            usage_text = f'has quota for the flavor "{name}"'
            yield build_missing_cause("flavor-missing", ResourceFlavor, name, usage_text, create_remedy, queue)
        elif flavor.topology and should_check_topology and not store.get_object(Topology, flavor.topology):
            create_remedy = Remedy(
                f'Create the Topology "{flavor.topology}", listing the node labels that are its levels.'
            )
            usage_text = f'uses the flavor "{name}", which places pods by a Topology'
            yield build_missing_cause("topology-missing", Topology, flavor.topology, usage_text, create_remedy, flavor)
    for name in dict.fromkeys(rule.name for rule in queue.checks):
        check = store.get_object(AdmissionCheck, name)
        if check is None:
            create_remedy = Remedy(
                f'Create the AdmissionCheck "{name}" for its controller, or take it out of the ClusterQueue.'
            )
            usage_text = f'makes jobs pass a check called "{name}"'
            yield build_missing_cause("admission-check-missing", AdmissionCheck, name, usage_text, create_remedy, queue)
        elif not (active := get_active_condition(store, check)) or not active.status:
            yield from list_connection_causes(store, check) or [_build_check_inactive_cause(queue, check, active)]


def _build_check_inactive_cause(queue: ClusterQueue, check: AdmissionCheck, active: Condition | None) -> Cause:
    if active and active.status is None and not check.active:
        headline = f'the check "{check.name}" is not applied yet, and may not become active'
        message = (
            f'The ClusterQueue "{queue.name}" starts nothing unless the AdmissionCheck "{check.name}" becomes active. '
            f"{active.message}"
        )
        return build_cause("unknown", "nobody", headline, message, [build_record_ref(check)])
    status_message = active and (active.message or active.reason)
    command = build_kubectl_command("describe", "admissioncheck", check.name)
    return build_cause(
        "admission-check-inactive",
        "admin",
        f'the check "{check.name}" that its queue requires is not working',
        join_sentences(
            f'The ClusterQueue "{queue.name}" makes jobs pass the AdmissionCheck "{check.name}", which is not active,',
            "so the queue starts nothing.",
            f"The check says: {status_message}" if status_message else "Its controller has never reported on it.",
        ),
        [build_record_ref(check), build_record_ref(queue)],
        [Remedy(f'See that the controller "{check.controller}" is running and set up for this check.', command)],
    )


def check_cohort_depth(store: ObjectStore, queue_name: str) -> Cause | None:
    """Return an `unknown` cause if the quota of the ClusterQueue cannot be computed."""
    if queue_name not in (store.get_derived("deep queues") or ()):
        return None
    message = (
        f'The ClusterQueue "{queue_name}" is in a tree of Cohorts that is more than {MAX_COHORT_DEPTH} levels deep. '
        "kueueui does not compute the quota of such a tree."
    )
    return build_cause("unknown", "nobody", "its cohort tree is too deep to analyse", message)


def build_cohort_cycle_cause(store: ObjectStore, cycle: tuple[str, ...], queue_name: str = "") -> Cause:
    cohorts = [cohort for name in cycle if (cohort := store.get_object(Cohort, name))]
    parent_field = "parent" if cohorts[0].api_version.endswith("v1alpha1") else "parentName"
    detach_command = build_patch_command("cohort", cycle[0], {"spec": {parent_field: None}})
    touch_remedy = Remedy(
        "Then have Kueue read the ClusterQueue again: if it was created during the loop, it stays inactive until then.",
        build_touch_command("clusterqueue", queue_name, ""),
    )
    return build_cause(
        "cohort-cycle",
        "admin",
        f"the Cohorts {format_quoted_list(cycle)} are each other's parents",
        "Queues share quota through a tree of Cohorts, but these form a loop: "
        f"{format_list(f'{member.name} is under {member.parent}' for member in cohorts)}. "
        "Kueue starts no job in a queue beneath them, even if the queue's status looks healthy.",
        map(build_record_ref, cohorts),
        [
            Remedy(f'Break the loop, for example by making "{cycle[0]}" the top of the tree.', detach_command),
            touch_remedy if queue_name else None,
        ],
    )
