"""Adapts the remedy that relabels a Deployment, which Kueue's webhook rejects while a replica is ready."""

from kueueui.diagnosis.cause_factories import find_deployment_name
from kueueui.diagnosis.render.kubectl import build_while_scaled_down_command
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import DiagnosisTarget
from kueueui.formatting import format_count
from kueueui.records.base import PRIORITY_LABEL
from kueueui.records.jobs import Job
from kueueui.records.verdict import Remedy
from kueueui.scheduler.releases import Feature

# The indexer imports the priority rules, which import this module.
lazy from kueueui.diagnosis.state.indexer import PARENT_KIND


def add_scale_down(store: ObjectStore, target: DiagnosisTarget, key: str, remedy: Remedy) -> Remedy:
    """Return `remedy`, which sets the label `key`, with a scale-down first if the label is immutable without one."""
    name, namespace = find_deployment_name(target), target.record.namespace
    deployment = store.get_object(Job, f"Deployment/{name}", namespace, PARENT_KIND) if name else None
    if not (deployment and deployment.has_ready_replicas and deployment.framework in store.config.frameworks):
        return remedy
    can_change_class = store.release_rules.is_certainly_on(Feature.MUTABLE_RUNNING_PRIORITY_LABEL)
    if key == PRIORITY_LABEL and key in deployment.labels and can_change_class:
        return remedy
    replica_count = deployment.pod_sets[0].count
    return Remedy(
        f"{remedy.text} Kueue rejects that while a replica is ready, so this first stops the running pods, and then "
        f"scales back to {format_count(replica_count, 'replica')}.",
        build_while_scaled_down_command(name, namespace, replica_count, remedy.command),
    )
