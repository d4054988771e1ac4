"""Records changes to the cluster's configuration, each queue's quota, Kueue's outages and gaps in the history."""

from collections.abc import Sequence
from typing import Any

import msgspec

from kueueui.bulk_insert import insert_rows
from kueueui.diagnosis.engine import Engine
from kueueui.records.base import Record, Timestamp
from kueueui.records.cluster_config import Namespace
from kueueui.records.queues import ClusterQueue, LocalQueue
from kueueui.records.snapshot import Changes
from kueueui.verdicts.models import ClusterEvent, ConfigObject, QuotaVersion
from kueueui.verdicts.store.admissions import encode_usage
from kueueui.verdicts.store.config_fields import CONFIG_TYPES, ConfigFields, list_changed_fields, read_config_fields
from kueueui.verdicts.store.job_updates import MAX_OBSERVATION_DELAY_SECONDS, Observation
from kueueui.verdicts.store.serialization import sanitize_text
from kueueui.verdicts.store.usage_periods import invalidate_totals

type _ObjectKey = tuple[str, str, str]  # kind, namespace and name

_decode_fields = msgspec.json.Decoder(ConfigFields).decode


class ClusterEventRecorder:
    """Compares each configuration record with its stored fields, so that changes during a restart are found too.

    Call `find_changes`, and then `write_changes` in a transaction if it returned true.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._objects: dict[_ObjectKey, ConfigObject] = {}
        self._keys_by_uid: dict[str, _ObjectKey] = {}
        self._quota_by_queue: dict[str, tuple[str, str]] = {}  # the latest cohort and nominal quota
        self._is_kueue_down = False
        self._last_gap: tuple[Timestamp, Timestamp] | None = None
        self._previous_read_at: Timestamp | None = None
        self._new_rows: list[ClusterEvent | QuotaVersion | ConfigObject] = []
        self._obsolete_ids: list[int] = []  # of ConfigObject rows

    def find_changes(self, changes: Changes, observation: Observation, is_initial: bool) -> bool:
        """Collect what `changes`, which the engine has applied, adds. Return whether there is anything to write."""
        self._previous_read_at = observation.previous_read_at
        if is_initial:
            self._load_stored_state()
        records = {_get_key(record): record for record in changes.changed if isinstance(record, CONFIG_TYPES)}
        removed_keys = self._objects.keys() if is_initial else map(self._keys_by_uid.get, changes.removed)
        for key in set(removed_keys) - records.keys():
            if key and key in self._objects and self._is_mirrored(key):
                self._record_deletion(key)
        for uid in changes.removed:
            self._keys_by_uid.pop(uid, None)
        for key, record in records.items():
            self._keys_by_uid[record.uid] = key
            self._record_object(key, record)
        if observation.gap and observation.gap != self._last_gap:
            self._last_gap = start, end = observation.gap
            self._new_rows.append(ClusterEvent(type=ClusterEvent.Type.GAP, at=start, ended_at=end))
        is_kueue_down = self._engine.shared_state.cluster.kueue_down_since is not None
        return bool(self._new_rows or self._obsolete_ids) or is_kueue_down != self._is_kueue_down

    def write_changes(self) -> None:
        now = self._engine.now
        ConfigObject.objects.filter(id__in=self._obsolete_ids).delete()
        for model in (ConfigObject, ClusterEvent, QuotaVersion):
            insert_rows([row for row in self._new_rows if isinstance(row, model)])
        invalidate_totals(min((row.at for row in self._new_rows if isinstance(row, QuotaVersion)), default=now), now)
        self._new_rows, self._obsolete_ids = [], []
        down_since = self._engine.shared_state.cluster.kueue_down_since
        if down_since is not None and not self._is_kueue_down:
            ClusterEvent.objects.create(type=ClusterEvent.Type.OUTAGE, at=down_since)
        elif down_since is None and self._is_kueue_down:
            ClusterEvent.objects.filter(ended_at=None).update(ended_at=self._get_earliest_change_time())
        self._is_kueue_down = down_since is not None

    def _load_stored_state(self) -> None:
        self._objects = {(row.kind, row.namespace, row.name): row for row in ConfigObject.objects.all()}
        versions = QuotaVersion.objects.order_by("at", "id")
        self._quota_by_queue = {version.cluster_queue: (version.cohort, version.nominal) for version in versions}
        self._is_kueue_down = ClusterEvent.objects.filter(ended_at=None).exists()

    def _is_mirrored(self, key: _ObjectKey) -> bool:
        (kind, namespace, _), coverage = key, self._engine.store.coverage
        is_in_scope = kind != "LocalQueue" or coverage.namespaces is None or namespace in coverage.namespaces
        return is_in_scope and kind not in coverage.unread

    def _get_earliest_change_time(self) -> Timestamp:
        """Return the earliest time for a change that was just read. Edits have no timestamp of their own."""
        now, previous_read_at = self._engine.now, self._previous_read_at
        return previous_read_at if previous_read_at and now - previous_read_at > MAX_OBSERVATION_DELAY_SECONDS else now

    def _record_object(self, key: _ObjectKey, record: Record) -> None:
        now, stored = self._engine.now, self._objects.get(key)
        fields = read_config_fields(record)
        fields_json = msgspec.json.encode(fields).decode()
        if stored and stored.fields == fields_json:
            return
        namespace = self._engine.store.get_object(Namespace, record.namespace)
        tenant = (namespace.uid if namespace else record.namespace) if isinstance(record, LocalQueue) else ""
        row = self._objects[key] = ConfigObject(
            kind=key[0], namespace=key[1], name=key[2], tenant=tenant, fields=fields_json
        )
        self._new_rows.append(row)
        changed_at = now
        if stored:
            self._obsolete_ids.append(stored.id)
            if changed_fields := list_changed_fields(_decode_fields(stored.fields), fields):
                self._add_event(ClusterEvent.Type.CHANGED, row, self._get_earliest_change_time(), now, changed_fields)
        elif self._previous_read_at and record.created_at >= self._previous_read_at // 1:
            changed_at = min(record.created_at, now)
            self._add_event(ClusterEvent.Type.CREATED, row, changed_at, changed_at)
        if isinstance(record, ClusterQueue):
            self._record_quota(record.name, changed_at, record.cohort, _encode_nominal_quota(record))

    def _record_deletion(self, key: _ObjectKey) -> None:
        row, now = self._objects.pop(key), self._engine.now
        self._obsolete_ids.append(row.id)
        self._add_event(ClusterEvent.Type.DELETED, row, self._get_earliest_change_time(), now)
        if row.kind == "ClusterQueue":
            self._record_quota(row.name, now, self._quota_by_queue.get(row.name, ("", ""))[0], nominal="")

    def _record_quota(self, queue: str, timestamp: Timestamp, cohort: str, nominal: str) -> None:
        if self._quota_by_queue.get(queue) != (cohort, nominal):
            self._quota_by_queue[queue] = cohort, nominal
            self._new_rows.append(QuotaVersion(cluster_queue=queue, at=timestamp, cohort=cohort, nominal=nominal))

    def _add_event(
        self, event_type: str, subject: ConfigObject, start: Timestamp, end: Timestamp, changes: Sequence[Any] = ()
    ) -> None:
        identity = {name: getattr(subject, name) for name in ("kind", "namespace", "name", "tenant")}
        changes_json = msgspec.json.encode(changes).decode()
        self._new_rows.append(
            ClusterEvent(type=str(event_type), at=start, ended_at=end, changes=changes_json, **identity)
        )


def _get_key(record: Record) -> _ObjectKey:
    return record.kind, record.namespace, sanitize_text(record.name)


def _encode_nominal_quota(queue: ClusterQueue) -> str:
    flavors = (flavor for group in queue.groups for flavor in group.flavors)
    quotas = (((flavor.flavor, quota.resource), quota.nominal) for flavor in flavors for quota in flavor.quotas)
    return encode_usage(tuple(sorted(quota for quota in quotas if quota[1])))
