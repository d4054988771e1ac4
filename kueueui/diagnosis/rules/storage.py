"""Rules for the PersistentVolumeClaims that prevent pods from being scheduled."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.diagnosis.builder import TARGET_PREFIX
from kueueui.diagnosis.cause_factories import (
    build_cause,
    build_record_ref,
    build_ref,
    build_resubmit_remedy,
    build_unknown_cause,
    quote_message,
)
from kueueui.diagnosis.render.kubectl import build_kubectl_command
from kueueui.diagnosis.render.suggestions import find_close_match
from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.owner_graph import OwnerGraph
from kueueui.formatting import format_list, format_quoted_list, format_selector, format_timestamp, join_sentences
from kueueui.records.jobs import Event
from kueueui.records.pods import Node, Pod, PodSet
from kueueui.records.storage import PROVISIONING_REASON, PersistentVolume, PersistentVolumeClaim
from kueueui.records.verdict import Cause, Note, Ref, Remedy, Who
from kueueui.scheduler.label_matching import find_unmet_requirements

CLAIM_KIND = "PersistentVolumeClaim"
_PROVISIONER_RESPONSE_SECONDS = 60
_PROVISIONING_TIMEOUT_SECONDS = 1800  # creating a file share or restoring a snapshot takes many minutes
# After these gRPC errors, a CSI driver may still be creating the volume.
_INCONCLUSIVE_ERROR = re.compile("code = (DeadlineExceeded|Aborted)")
_NAMED_CLAIM_ERROR = re.compile(r'persistentvolumeclaim "([^"]+)" (not found|is being deleted|bound to non-existent)')
_UNBOUND_CLAIM_ERROR = re.compile(
    "unbound (immediate )?PersistentVolumeClaims|ephemeral volume controller|VolumeBinding"
)


class BoundVolume(NamedTuple):
    """A volume that only some nodes can reach, and the claim through which a pod mounts it."""

    claim: PersistentVolumeClaim
    volume: PersistentVolume

    def is_reachable_from(self, node: Node) -> bool:
        return any(not find_unmet_requirements(term, node.labels) for term in self.volume.node_affinity)


def list_claim_refs(pod: Pod) -> list[Ref]:
    names = (volume.source_name for volume in pod.volumes if volume.source_kind == CLAIM_KIND)
    return [build_ref(CLAIM_KIND, name, pod.namespace) for name in dict.fromkeys(names)]


def iter_bound_volumes(store: ObjectStore, pod: Pod) -> Iterator[BoundVolume]:
    for ref in list_claim_refs(pod):
        claim = store.get_object(PersistentVolumeClaim, ref.name, pod.namespace)
        if claim and (volume := store.get_object(PersistentVolume, claim.volume)) and volume.node_affinity:
            yield BoundVolume(claim, volume)


def check_claims(store: ObjectStore, owner_graph: OwnerGraph, pod: Pod, scheduler_message: str) -> Cause | None:
    """Return a cause if a claim of the unscheduled `pod` is absent, terminating, lost or unbound.

    A claim's record takes precedence. Where it is unread, kube-scheduler's message is the evidence.
    """
    errors = dict(_NAMED_CLAIM_ERROR.findall(scheduler_message))
    is_reported_unbound = bool(_UNBOUND_CLAIM_ERROR.search(scheduler_message))
    causes = []
    for name in dict.fromkeys([*errors, *(ref.name for ref in list_claim_refs(pod))]):
        ref = build_ref(CLAIM_KIND, name, pod.namespace)
        claim = store.get_object(PersistentVolumeClaim, name, pod.namespace)
        error = "" if claim else errors.get(name, "")
        if error == "not found":
            causes.append(_build_missing_claim_cause(store, ref))
        elif error == "is being deleted" or (claim and claim.terminating):
            remedy = Remedy("Create the claim again once it is gone. Its deletion waits for every pod that mounts it.")
            causes.append(_build_claim_cause(ref, "submitter", "is being deleted", "", [remedy]))
        elif error or (claim and claim.phase == "Lost"):
            remedy = _build_describe_remedy(ref, "Restore the PersistentVolume, or create the claim again.")
            causes.append(_build_claim_cause(ref, "admin", "has lost its volume", "", [remedy]))
        elif claim is None or claim.phase != "Bound":
            events = _list_claim_events(store, owner_graph, claim) if claim else []
            # A claim that waits for its first consumer is Pending whenever the pod has another obstacle.
            if is_reported_unbound or (events and not scheduler_message):
                causes.append(_build_unbound_claim_cause(store, pod, ref, claim, events))
    if not causes:
        return None
    first_cause = max(causes, key=lambda cause: (cause.blocks, cause.code == "unknown"))
    objects = (ref for cause in (first_cause, *causes) for ref in cause.objects)
    return replace(first_cause, objects=tuple(dict.fromkeys(objects))[:10])


def _list_claim_events(store: ObjectStore, owner_graph: OwnerGraph, claim: PersistentVolumeClaim) -> list[Event]:
    store.dependencies.current_reads.add((TARGET_PREFIX, claim.uid))  # an Event marks its object's UID as dirty
    return owner_graph.list_object_events(claim.uid)


def _build_claim_cause(
    claim: Ref, who: Who, problem: str, detail: str, remedies: Sequence[Remedy | None], close_match: Ref | None = None
) -> Cause:
    headline = f'the volume claim "{claim.name}" {problem}'
    message = join_sentences(f'The pod mounts the PersistentVolumeClaim "{claim.name}", which {problem}.', detail)
    cause = build_cause("pods-unschedulable", who, headline, message, [claim, close_match], remedies)
    return replace(cause, culprit=claim)


def _build_describe_remedy(claim: Ref, text: str) -> Remedy:
    return Remedy(text, build_kubectl_command("describe", "pvc", claim.name, namespace=claim.namespace or ""))


def _build_missing_claim_cause(store: ObjectStore, claim: Ref) -> Cause:
    namespace = claim.namespace or ""
    match = find_close_match(claim.name, (item.name for item in store.list_objects(PersistentVolumeClaim, namespace)))
    remedies = [
        build_resubmit_remedy(f'with the claim "{match}"') if match else None,
        Remedy(f'Create the claim in the namespace "{namespace}". The pods are then scheduled without a resubmission.'),
    ]
    detail = f'Did you mean "{match}"?' if match else ""
    match_ref = build_ref(CLAIM_KIND, match, namespace) if match else None
    return _build_claim_cause(claim, "submitter", "does not exist", detail, remedies, match_ref)


def _build_unbound_claim_cause(
    store: ObjectStore, pod: Pod, ref: Ref, claim: PersistentVolumeClaim | None, events: Sequence[Event]
) -> Cause:
    warnings = [event.message for event in events if event.type == "Warning"]
    error = next((message for message in reversed(warnings) if not _INCONCLUSIVE_ERROR.search(message)), "")
    remedy = _build_describe_remedy(ref, "See why no volume is provided.")
    if re.search(r'storageclass\S* "[^"]*" not found', error):
        remedy = Remedy("Create the claim again with one of these classes.", build_kubectl_command("get", "sc"))
        detail = quote_message("Its provisioner", error)
        return _build_claim_cause(ref, "submitter", "names a StorageClass that does not exist", detail, [remedy])
    if error:
        detail = quote_message("Its provisioner", error)
        return _build_claim_cause(ref, "admin", "is not bound to a volume", detail, [remedy])
    if warnings:
        return _build_unknown_claim_cause(ref, quote_message("Its provisioner", warnings[-1]))
    if attempt_times := [event.first_seen for event in events if event.reason == PROVISIONING_REASON]:
        detail = f"Its provisioner began at {format_timestamp(min(attempt_times))}, and has reported no error."
        if store.dependencies.has_passed(min(attempt_times) + _PROVISIONING_TIMEOUT_SECONDS):
            return _build_unknown_claim_cause(ref, detail)
        return _build_claim_cause(ref, "nobody", "is being provisioned", detail, [])
    created_at = (claim or pod).created_at
    if not store.dependencies.has_passed(created_at + _PROVISIONER_RESPONSE_SECONDS):
        return _build_claim_cause(ref, "nobody", "is new, and has no volume yet", "", [])
    if claim is None and (gap := store.get_coverage_gap(CLAIM_KIND, ref.name, pod.namespace, pod.created_at)):
        evidence = join_sentences(
            f"Claims could not be read ({gap}), so its provisioner may still be at work.",
            len(list_claim_refs(pod)) > 1 and "The unbound claim may be another of the pod's.",
        )
        return _build_unknown_claim_cause(ref, evidence)
    if claim is None:
        detail = ""
    elif claim.storage_class:
        lacks_events = store.coverage.lacks_events or store.get_coverage_gap("Event")
        if lacks_events and not store.dependencies.has_passed(created_at + _PROVISIONING_TIMEOUT_SECONDS):
            return _build_unknown_claim_cause(ref, "Events were not read, so its provisioner may still be at work.")
        detail = f'The StorageClass "{claim.storage_class}" has not provided one.'
    else:
        detail = "It has no StorageClass, so it needs an existing PersistentVolume that matches it."
    return _build_claim_cause(ref, "admin", "is not bound to a volume", detail, [remedy])


def _build_unknown_claim_cause(claim: Ref, evidence: str) -> Cause:
    cause = build_unknown_cause(
        f'the volume claim "{claim.name}" has no volume yet',
        f'The pod mounts the PersistentVolumeClaim "{claim.name}", which has no volume yet. {evidence}',
        "If this lasts, an admin should check its provisioner.",
        [_build_describe_remedy(claim, "Look at the claim's events.")],
        [claim],
    )
    return replace(cause, culprit=claim)


def build_unreachable_volume_cause(volumes: Sequence[BoundVolume], flavors: Sequence[Ref]) -> Cause:
    """Build the cause for a pod none of whose eligible nodes can reach all of `volumes`."""
    locations = [
        f'The volume of the claim "{claim.name}" can be used only on nodes with '
        f"{format_list(map(format_selector, volume.node_affinity), conjunction='or')}."
        for claim, volume in volumes
    ]
    message = join_sentences(
        *locations,
        "The pod can run on no such node.",
        bool(flavors)
        and f"Kueue chose the flavor {format_quoted_list(ref.name for ref in flavors)} without regard to volumes.",
    )
    objects = [*(build_record_ref(record) for bound in volumes for record in bound), *flavors]
    remedies = [
        build_resubmit_remedy("with a claim whose volume its nodes can reach"),
        Remedy("An admin can add a suitable node where the volume is."),
    ]
    headline = "its volume is not where its pods can run"
    return replace(
        build_cause("pods-unschedulable", "submitter", headline, message, objects, remedies), culprit=objects[0]
    )


def build_missing_claim_note(store: ObjectStore, namespace: str, pod_sets: Sequence[PodSet]) -> Note | None:
    """Return a note if a job that is not admitted mounts an absent claim. Its operator may yet create that."""
    names = [
        name
        for pod_set in pod_sets
        for name in pod_set.spec.volume_claims
        if not store.get_object(PersistentVolumeClaim, name, namespace)
        and not store.get_coverage_gap(CLAIM_KIND, name, namespace)
    ]
    if not names:
        return None
    return Note(
        "claim-missing",
        f"It mounts the PersistentVolumeClaim {format_quoted_list(dict.fromkeys(names))}, which does not exist. "
        "Unless that is created, the job will hold quota without running once it is admitted.",
    )
