"""Applies mirror changes to the diagnosis engine and writes the results that differ from the stored ones.

One admission changes the position and available quota of every job behind it. That shared state is stored once per
queue in `SharedDocument` rows, so the `Job` rows do not have to be rewritten. The writer keeps a fingerprint of every
row and document in memory, and an update that changes nothing runs no query.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched

import msgspec
from django.db import transaction
from django.db.models import F, Q

from kueueui.bulk_insert import insert_rows, replace_rows, tune_connection_for_writes
from kueueui.diagnosis.engine import ChangedKeys, Engine
from kueueui.diagnosis.summary import summarize_diagnosis
from kueueui.records.base import Timestamp
from kueueui.records.cluster_config import Namespace
from kueueui.records.jobs import Event
from kueueui.records.queue_state import Catalog
from kueueui.records.snapshot import Changes
from kueueui.verdicts.models import Admission, Job, Progress, SharedDocument, TimelineEntry
from kueueui.verdicts.store import timeline
from kueueui.verdicts.store.admissions import save_admissions
from kueueui.verdicts.store.cluster_events import ClusterEventRecorder
from kueueui.verdicts.store.dispatched_copies import find_previous_rows
from kueueui.verdicts.store.job_updates import CachedRow, JobUpdate, JobUpdateBuilder, Observation
from kueueui.verdicts.store.pending_queue_encoder import PendingQueueEncoder
from kueueui.verdicts.store.queue_state import (
    CATALOG_KEY,
    CLUSTER_KEY,
    COHORT_PREFIX,
    PENDING_QUEUE_PREFIX,
    QUEUE_PREFIX,
)
from kueueui.verdicts.store.serialization import (
    compute_fingerprint,
    decode_diagnosis,
    format_culprit,
)
from kueueui.verdicts.store.usage_periods import invalidate_totals

# Rows per transaction: few enough that other writers never wait long for SQLite's write lock.
_BATCH_SIZE = 1000

type _DocumentBodies = dict[str, bytes | None]  # by document key; None deletes the document


class VerdictWriter:
    """Keeps the stored verdicts equal to the engine's diagnoses.

    `guard` is called at the start of each transaction, and must raise if another process has taken over the lease.
    The first `apply` call must contain every record. After an exception, discard the instance and create a new one.
    """

    def __init__(self, guard: Callable[[], None] = lambda: None) -> None:
        self.engine = Engine()
        self._guard = guard
        self._cached_rows: dict[str, CachedRow] = {}  # by job key
        self._row_ids = {"": 0}  # duplicates `CachedRow.id`, for fast encoding of long pending queues
        self._queue_encoder = PendingQueueEncoder(self._row_ids)
        self._document_fingerprints: dict[str, int] = {}
        self._catalog: Catalog | None = None
        self._event_matcher = timeline.EventMatcher()
        self._event_recorder = ClusterEventRecorder(self.engine)
        self._is_initialized = False

    @property
    def wake_at(self) -> Timestamp | None:
        return self.engine.wake_at

    def apply(self, changes: Changes, observation: Observation | None = None, max_scans: int | None = None) -> None:
        """Diagnose `changes`, and write the rows, documents and timeline entries that changed as a result.

        For `max_scans`, see `Engine.apply_changes`.
        """
        is_initial, observation = not self._is_initialized, observation or Observation()
        changed = self.engine.apply_changes(changes, None if is_initial else max_scans)
        obsolete_keys = self._load_stored_state(changed) if is_initial else []
        self._is_initialized = True
        if self._event_recorder.find_changes(changes, observation, is_initial):
            with self._begin_revision():
                self._event_recorder.write_changes()
        builder = JobUpdateBuilder(self.engine, observation, is_initial)
        changed.diagnoses.update(builder.versions_by_key)
        diagnoses = self.engine.diagnoses
        self._rekey_dispatched_copies(changed.diagnoses)
        job_keys = self._sort_by_creation(changed.diagnoses)
        batches = list(batched(job_keys, _BATCH_SIZE, strict=False))
        documents = self._drop_unchanged(self._encode_shared_state(changed) | dict.fromkeys(obsolete_keys))
        if is_initial:
            tune_connection_for_writes()
        # A typical small update is a single transaction, so that no request sees a job without its queue's state.
        for batch_number, batch in enumerate(batches[:-1], 1):
            with self._begin_revision() as revision:
                self._write_documents(documents, revision)
                self._write_jobs(batch, builder, revision)
                documents = {}
                if is_initial:
                    Progress.objects.update(diagnosed_jobs=batch_number * _BATCH_SIZE, total_jobs=len(job_keys))
        if is_initial or batches or documents or changed.pending_queues:
            with self._begin_revision() as revision:
                self._write_jobs(batches[-1] if batches else (), builder, revision)
                documents |= self._drop_unchanged(self._encode_pending_queues(changed))
                self._write_documents(documents, revision)
                if is_initial:
                    Progress.objects.update(complete=True, diagnosed_jobs=len(diagnoses), total_jobs=len(diagnoses))
        self._write_events([record for record in changes.changed if isinstance(record, Event)], is_initial)

    def _sort_by_creation(self, keys: Iterable[str]) -> list[str]:
        """Row ids, which the REST API paginates by, then follow the order of submission."""
        diagnoses = self.engine.diagnoses
        return sorted(keys, key=lambda key: (diagnoses[key].created_at if key in diagnoses else 0, key))

    @contextmanager
    def _begin_revision(self) -> Iterator[int]:
        """Open a guarded transaction, and yield its new revision number."""
        with transaction.atomic():
            self._guard()
            Progress.objects.update(revision=F("revision") + 1)
            yield Progress.objects.values_list("revision", flat=True).get()

    def _load_stored_state(self, changed: ChangedKeys) -> list[str]:
        """Fill the caches from the database, and add the stored jobs and pending queues to `changed`.

        Returns the keys of the documents whose ClusterQueue or cohort tree no longer exists.
        """
        Progress.objects.get_or_create(pk=1)
        live_rows = Job.objects.filter(deleted_at=None).values_list("key", *CachedRow._fields)
        self._cached_rows = {key: CachedRow(*columns) for key, *columns in live_rows.iterator()}
        self._row_ids |= {key: row.id for key, row in self._cached_rows.items()}
        changed.diagnoses.update(self._cached_rows)

        documents = SharedDocument.objects.filter(
            Q(key__in=[CLUSTER_KEY, CATALOG_KEY])
            | Q(key__startswith=QUEUE_PREFIX)
            | Q(key__startswith=COHORT_PREFIX)
            | Q(key__startswith=PENDING_QUEUE_PREFIX)
        )
        fingerprints = {key: compute_fingerprint(bytes(body)) for key, body in documents.values_list("key", "body")}
        self._document_fingerprints = fingerprints
        changed.pending_queues.update(
            key.removeprefix(PENDING_QUEUE_PREFIX) for key in fingerprints if key.startswith(PENDING_QUEUE_PREFIX)
        )
        current_keys = {QUEUE_PREFIX + name for name in changed.queues}
        current_keys |= {COHORT_PREFIX + name for name in changed.cohort_trees}
        return [
            key for key in fingerprints if key.startswith((QUEUE_PREFIX, COHORT_PREFIX)) and key not in current_keys
        ]

    def _encode_shared_state(self, changed: ChangedKeys) -> _DocumentBodies:
        state = self.engine.shared_state
        values: dict[str, object] = {CLUSTER_KEY: state.cluster}
        values |= {QUEUE_PREFIX + name: state.queues.get(name) for name in changed.queues}
        values |= {COHORT_PREFIX + name: state.cohort_trees.get(name) for name in changed.cohort_trees}
        if (catalog := self.engine.build_catalog()) != self._catalog:
            values[CATALOG_KEY] = self._catalog = catalog
        return {key: None if value is None else msgspec.json.encode(value) for key, value in values.items()}

    def _encode_pending_queues(self, changed: ChangedKeys) -> _DocumentBodies:
        bodies: _DocumentBodies = {}
        for name in changed.pending_queues:
            keys = self.engine.get_pending_keys(name)
            bodies[PENDING_QUEUE_PREFIX + name] = self._queue_encoder.encode_queue(name, keys) or None
        return bodies

    def _drop_unchanged(self, bodies: _DocumentBodies) -> _DocumentBodies:
        """Return the `bodies` that differ from the stored documents, and record their new fingerprints."""
        changed_bodies = {}
        for key, body in bodies.items():
            previous_fingerprint = self._document_fingerprints.pop(key, None)
            if body is not None:
                self._document_fingerprints[key] = compute_fingerprint(body)
            if self._document_fingerprints.get(key) != previous_fingerprint:
                changed_bodies[key] = body
        return changed_bodies

    def _write_documents(self, bodies: _DocumentBodies, revision: int) -> None:
        SharedDocument.objects.bulk_create(
            [SharedDocument(key=key, revision=revision, body=body) for key, body in bodies.items() if body is not None],
            update_conflicts=True,
            unique_fields=["key"],
            update_fields=["revision", "body"],
        )
        if deleted_keys := [key for key, body in bodies.items() if body is None]:
            SharedDocument.objects.filter(key__in=deleted_keys).delete()

    def _write_jobs(self, keys: Sequence[str], builder: JobUpdateBuilder, revision: int) -> None:
        now, cached_rows = self.engine.now, self._cached_rows
        updates = self._build_job_updates(keys, builder)
        for update in updates:
            update.row.revision = revision
        replace_rows([update.row for update in updates if update.row.id])
        insert_rows([update.row for update in updates if not update.row.id])
        for row, entries, admissions, _ in updates:
            culprit = sys.intern(row.culprit)  # the jobs of a queue have the same one
            cached_rows[row.key] = CachedRow(
                row.id, row.fingerprint, row.tenant, row.phase, row.changed_at, row.state, row.cause, culprit
            )
            self._row_ids[row.key] = row.id
            if row.deleted_at is not None:
                del cached_rows[row.key], self._row_ids[row.key]
            for index, entry in enumerate(entries):
                entry.job_id, entry.tenant = row.id, row.tenant
                entry.source = entry.source or f"{entry.type}/{revision}/{index}"
            for admission in admissions:
                admission.job_id, admission.tenant = row.id, row.tenant
        insert_rows([entry for update in updates for entry in update.entries], ignore_conflicts=True)
        save_admissions([admission for update in updates for admission in update.admissions])
        invalidate_totals(min((update.earliest_change for update in updates), default=now), now)

    def _build_job_updates(self, keys: Sequence[str], builder: JobUpdateBuilder) -> list[JobUpdate]:
        """Build the update of each job in `keys` whose stored row is out of date."""
        diagnoses, cached_rows = self.engine.diagnoses, self._cached_rows
        self._restore_deleted_rows([key for key in keys if key in diagnoses and key not in cached_rows])
        deleted_keys = [key for key in keys if key not in diagnoses and key in cached_rows]
        bodies = {}  # of the changed diagnoses, with their fingerprints
        for key in keys:
            if diagnosis := diagnoses.get(key):
                fingerprint = compute_fingerprint(body := msgspec.json.encode(diagnosis))
                cached = cached_rows.get(key)
                if not cached or cached.fingerprint != fingerprint or key in builder.versions_by_key:
                    bodies[key] = body, fingerprint
        stored_keys = (key for key in (*deleted_keys, *bodies) if key in cached_rows)
        builder.load_history(
            [cached_rows[key].id for key in stored_keys if builder.needs_history(key, cached_rows[key])]
        )
        updates = [builder.build_deletion(cached_rows[key]) for key in deleted_keys]
        for key, (body, fingerprint) in bodies.items():
            update = builder.build_update(key, body, cached := cached_rows.get(key))
            update.row.fingerprint = fingerprint
            if cached:
                update.row.id = cached.id
                self._update_tenant(update.row, cached.tenant)
            updates.append(update)
        return updates

    def _rekey_dispatched_copies(self, keys: Iterable[str]) -> None:
        """Move the row of each copy from a MultiKueue manager to its new key."""
        diagnoses, cached_rows = self.engine.diagnoses, self._cached_rows
        new_keys = (key for key in keys if key not in cached_rows and key in diagnoses)
        if previous_rows := list(find_previous_rows(new_keys, diagnoses)):
            with self._begin_revision():
                for row_id, previous_key, key in previous_rows:
                    Job.objects.filter(id=row_id).update(key=key)
                    if previous_key in cached_rows:
                        cached_rows[key], self._row_ids[key] = (
                            cached_rows.pop(previous_key),
                            self._row_ids.pop(previous_key),
                        )

    def _restore_deleted_rows(self, keys: Sequence[str]) -> None:
        """Reuse the row and timeline of each job that only appeared deleted, as when the Workload watch lags."""
        for row in Job.objects.filter(key__in=keys, deleted_at__isnull=False):
            diagnosis = self.engine.diagnoses[row.key]
            # A key with "/" is a pod group's name, not a UID, so only the Workload shows that the job is the same.
            if "/" in row.key and decode_diagnosis(row).workload_uid != (diagnosis.workload_uid or None):
                continue
            row.timeline.filter(type=TimelineEntry.Type.DELETION).delete()
            last_verdict = row.timeline.filter(type=TimelineEntry.Type.VERDICT).order_by("id").last()
            self._cached_rows[row.key] = CachedRow(
                id=row.id,
                fingerprint=row.fingerprint,
                tenant=row.tenant,
                phase=row.phase,
                changed_at=last_verdict.at if last_verdict else row.changed_at,
                state=last_verdict.state if last_verdict else "",
                cause=last_verdict.code if last_verdict else "",
                culprit=format_culprit(summarize_diagnosis(diagnosis).culprit),
            )

    def _update_tenant(self, row: Job, stored_tenant: str) -> None:
        if stored_tenant == row.tenant:
            return
        if stored_tenant != row.namespace and not self._is_in_current_namespace(row):
            # Keep the UID: a job that outlives its namespace must not be visible to a new namespace of that name.
            row.tenant = stored_tenant
        else:
            TimelineEntry.objects.filter(job_id=row.id).update(tenant=row.tenant)
            Admission.objects.filter(job_id=row.id).update(tenant=row.tenant)
            invalidate_totals(row.created_at, self.engine.now)

    def _is_in_current_namespace(self, row: Job) -> bool:
        """If the Namespace watch lags, a job of a recreated namespace is first stored under its predecessor's UID."""
        namespace = self.engine.store.get_object(Namespace, row.namespace)
        return namespace is not None and namespace.created_at <= row.created_at

    def _write_events(self, events: list[Event], is_initial: bool) -> None:
        entries: dict[tuple[int, str], TimelineEntry] = {}  # by (job id, source)
        for key, entry in self._event_matcher.build_entries(self.engine, events):
            entry.job_id, entry.tenant = self._cached_rows[key].id, self._cached_rows[key].tenant
            entries[entry.job_id, entry.source] = entry
        if is_initial and entries:
            earliest = min(entry.at for entry in entries.values())
            stored_entries = TimelineEntry.objects.filter(type=TimelineEntry.Type.EVENT, at__gte=earliest)
            for job_id, source, count in stored_entries.values_list("job_id", "source", "count").iterator():
                if (job_id, source) in entries and entries[job_id, source].count == count:
                    del entries[job_id, source]
        for batch in batched(entries.values(), _BATCH_SIZE, strict=False):
            with self._begin_revision():
                TimelineEntry.objects.bulk_create(
                    batch,
                    update_conflicts=True,
                    unique_fields=["job", "source"],
                    update_fields=["message", "unredacted_message", "count"],
                )
