"""Converts configuration manifests to the records that `kubectl apply` and `kubectl delete` would leave."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_record_ref
from kueueui.diagnosis.engine import Engine
from kueueui.diagnosis.rules.admission_check_status import PARAMETER_KINDS
from kueueui.diagnosis.rules.queue_resolution import list_flavor_names
from kueueui.records.base import Record
from kueueui.records.cluster_config import KueueConfig, ResourceQuota
from kueueui.records.multikueue import MultiKueueCluster
from kueueui.records.queues import AdmissionCheck, ClusterQueue, Cohort, LocalQueue, ResourceFlavor
from kueueui.records.verdict import Finding, Remedy

_METADATA_AND_STATUS_FIELDS = (
    *("uid", "created_at", "api_version", "managed_by", "edited_at", "is_edited"),
    *("active", "consumed", "used"),
)
# An update of a queue or cohort makes Kueue retry its jobs, and a given configuration counts as loaded.
_ALWAYS_APPLIED_TYPES = ClusterQueue, Cohort, KueueConfig


class ConfigChanges(NamedTuple):
    changed: list[Record]
    deleted: list[Record]
    findings: list[Finding]  # one for each deletion that a finalizer would block


def resolve_config_manifests(engine: Engine, manifests: Sequence[Record]) -> ConfigChanges:
    """A terminating manifest requests the deletion of the object with its name."""
    store, changes = engine.store, ConfigChanges([], [], [])
    deletions, names = [], set()
    for manifest in manifests:
        existing = store.get_object(Record, manifest.name, manifest.namespace, manifest.kind)
        if existing and not isinstance(manifest, _ALWAYS_APPLIED_TYPES) and has_same_spec(existing, manifest):
            continue  # most of a repository's objects
        names.add((manifest.kind, manifest.name))
        if not manifest.terminating:
            changes.changed.append(_build_applied_record(manifest, existing, engine.now))
        elif isinstance(existing, ClusterQueue) and engine.pending_queues[existing.name].holders:
            changes.changed.append(replace(existing, terminating=True))  # its finalizer waits for the admitted jobs
        elif existing:
            deletions.append(existing)

    # Kueue evaluates a check again when the configuration that it names is applied or deleted.
    checks = {check.uid: check for check in (*store.list_objects(AdmissionCheck), *changes.changed)}.values()
    for check in (check for check in checks if isinstance(check, AdmissionCheck) and check not in deletions):
        if (
            check.parameters_kind in PARAMETER_KINDS.values()
            and (check.parameters_kind, check.parameters_name) in names
        ):
            changes.changed[:] = [record for record in changes.changed if record.uid != check.uid]
            changes.changed.append(_reset_check_status(check))

    queues_and_flavors = (*store.list_objects(ClusterQueue), *store.list_objects(ResourceFlavor), *changes.changed)
    remaining = {record.uid: record for record in queues_and_flavors}
    # Referrers come first, since deleting one releases the objects that it uses.
    for record in sorted(deletions, key=lambda item: (item.kind != "ClusterQueue", item.kind != "ResourceFlavor")):
        if referrer := next(_iter_referrers(record, remaining.values()), None):
            changes.findings.append(_build_in_use_finding(record, referrer))
        else:
            remaining.pop(record.uid, None)
            changes.deleted.append(record)
    return changes


def has_same_spec(existing: Record, manifest: Record, ignored_fields: Collection[str] = ()) -> bool:
    names = set(existing.__struct_fields__).difference(_METADATA_AND_STATUS_FIELDS, ignored_fields)
    return type(existing) is type(manifest) and all(
        getattr(existing, name) == getattr(manifest, name) for name in names
    )


def _build_applied_record(manifest: Record, existing: Record | None, now: float) -> Record:
    applied = replace(manifest, uid=f"sandbox/{manifest.kind}/{manifest.namespace}/{manifest.name}", created_at=now)
    if isinstance(applied, ClusterQueue | LocalQueue):
        applied = replace(applied, active=None)  # the Active condition describes the previous spec
    elif isinstance(applied, AdmissionCheck):
        if not isinstance(existing, AdmissionCheck) or existing.spec != applied.spec:
            return _reset_check_status(replace(applied, uid=existing.uid) if existing else applied)
        applied = replace(applied, active=existing.active)
    elif isinstance(applied, MultiKueueCluster):
        if not isinstance(existing, MultiKueueCluster):
            return replace(applied, active=None, created_at=0)
        applied = replace(applied, active=existing.active)
    elif isinstance(applied, ResourceQuota) and isinstance(existing, ResourceQuota):
        applied = replace(applied, used=existing.used)
    return replace(applied, uid=existing.uid, created_at=existing.created_at) if existing else applied


def _reset_check_status(check: AdmissionCheck) -> AdmissionCheck:
    """The diagnosis predicts the status of a check that has neither a status nor a creation time."""
    return replace(check, active=None, created_at=0)


def _iter_referrers(record: Record, candidates: Iterable[Record]) -> Iterator[Record]:
    """Yield the objects for which Kueue keeps its `resource-in-use` finalizer on `record`."""
    for candidate in candidates:
        references: list[tuple[str, str]] = []
        if isinstance(candidate, ClusterQueue):
            references += [("ResourceFlavor", name) for name in list_flavor_names(candidate)]
            references += [("AdmissionCheck", rule.name) for rule in candidate.checks]
        elif isinstance(candidate, ResourceFlavor):
            references.append(("Topology", candidate.topology))
        if (record.kind, record.name) in references:
            yield candidate


def _build_in_use_finding(record: Record, referrer: Record) -> Finding:
    message = (
        f'The {record.kind} "{record.name}" is used by the {referrer.kind} "{referrer.name}", so Kueue\'s finalizer '
        "would block its deletion."
    )
    remedy = Remedy(f"Remove it from the {referrer.kind} first.")
    return Finding("deletion-blocked", message, build_record_ref(record), (build_record_ref(referrer),), (remedy,))
