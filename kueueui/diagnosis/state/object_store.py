"""The cluster's objects as the rules read them. Every read is recorded in the DependencyTracker."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Concatenate

from kueueui.diagnosis.state.dependency_tracker import DependencyTracker
from kueueui.diagnosis.state.release import ReleaseRules, build_release_rules, detect_release
from kueueui.records.base import FlavorResource, MalformedObject, MilliQuantity, Record, Timestamp
from kueueui.records.cluster_config import KueueConfig
from kueueui.records.snapshot import Coverage
from kueueui.scheduler.releases import Feature, Features

# Kueue's defaults, used when its ConfigMap is not among the records.
ASSUMED_CONFIG = KueueConfig(kind="ConfigMap", name="", uid="", namespace="kueue-system")
_ASSUMED_RELEASE_RULES = build_release_rules(detect_release(None, None, ()))
_ASSUMED_FEATURE_KEY = "assumed feature"


class ObjectStore:
    """Records by kind, namespace and name, and the values that the Indexer derives from them.

    In the read methods, `kind` defaults to the class name of `type_`.
    """

    def __init__(self) -> None:
        self.dependencies = DependencyTracker()
        self._records: dict[tuple[str, str], dict[str, Record]] = defaultdict(dict)  # by (kind, namespace), then name
        self._derived: dict[Hashable, Any] = {}

    def put_record(self, record: Record) -> None:
        by_name = self._records[record.kind, record.namespace]
        if by_name.get(record.name) != record:
            by_name[record.name] = record
            self._invalidate_record(record)

    def remove_record(self, record: Record) -> None:
        by_name = self._records.get((record.kind, record.namespace), {})
        # A new object with the same name and another UID may already have replaced the record.
        if record.name in by_name and by_name[record.name].uid == record.uid:
            del by_name[record.name]
            if not by_name:
                del self._records[record.kind, record.namespace]
            self._invalidate_record(record)

    def _invalidate_record(self, record: Record) -> None:
        self.dependencies.invalidate_key((record.kind, record.namespace, record.name))
        self.dependencies.invalidate_key((record.kind, record.namespace))
        self.dependencies.invalidate_key((record.kind,))

    def get_object[RecordT: Record](
        self, type_: type[RecordT], name: str, namespace: str = "", kind: str = ""
    ) -> RecordT | None:
        kind = kind or type_.__name__
        self.dependencies.current_reads.add((kind, namespace, name))
        by_name = self._records.get((kind, namespace))
        record = by_name.get(name) if by_name else None
        return record if isinstance(record, type_) else None

    def list_objects[RecordT: Record](self, type_: type[RecordT], namespace: str = "", kind: str = "") -> list[RecordT]:
        """Return the records in `namespace`, sorted by name. An empty `namespace` selects cluster-scoped objects."""
        kind = kind or type_.__name__
        self.dependencies.current_reads.add((kind, namespace))
        by_name = self._records.get((kind, namespace), {})
        return [record for _, record in sorted(by_name.items()) if isinstance(record, type_)]

    def list_in_all_namespaces[RecordT: Record](self, type_: type[RecordT], kind: str = "") -> list[RecordT]:
        """Return the records of every namespace, sorted by namespace and name."""
        kind = kind or type_.__name__
        self.dependencies.current_reads.add((kind,))
        namespaces = sorted(namespace for stored_kind, namespace in self._records if stored_kind == kind)
        return [
            record
            for namespace in namespaces
            for _, record in sorted(self._records[kind, namespace].items())
            if isinstance(record, type_)
        ]

    def set_derived(self, key: Hashable, value: object) -> None:
        """Set a value derived from many records, and invalidate its dependents if it changed. None deletes `key`."""
        if self._derived.get(key) != value:
            if value is None:
                del self._derived[key]
            else:
                self._derived[key] = value
            self.dependencies.invalidate_key(key)

    def get_derived(self, key: Hashable) -> Any:
        self.dependencies.current_reads.add(key)
        return self._derived.get(key)

    @property
    def config(self) -> KueueConfig:
        return self.get_derived("config") or ASSUMED_CONFIG

    @property
    def coverage(self) -> Coverage:
        return self.get_derived("coverage") or Coverage()

    @property
    def release_rules(self) -> ReleaseRules:
        return self.get_derived("release rules") or _ASSUMED_RELEASE_RULES

    @property
    def features(self) -> Features:
        """The features of the running release, or of the assumed one."""
        return self.release_rules.possible_features[0]

    def has_feature(self, feature: Feature) -> bool:
        """Call this only where `feature` decides the result: if it is uncertain, the job's verdict gets a note."""
        rules = self.release_rules
        if feature in rules.uncertain_features:
            self.dependencies.current_reads.add(_ASSUMED_FEATURE_KEY)
        return feature in rules.possible_features[0]

    def has_assumed_feature(self) -> bool:
        """Return whether the running computation depends on a `has_feature` result that is uncertain."""
        return self.dependencies.has_read(_ASSUMED_FEATURE_KEY)

    @property
    def kueue_down_since(self) -> Timestamp | None:
        down_since: Timestamp | None = self.get_derived("kueue down since")
        return down_since

    @property
    def unapplied_config_edited_at(self) -> Timestamp | None:
        """When Kueue's ConfigMap was edited, if Kueue has not restarted since."""
        # Every job without quota reads the first key anyway, so this normally adds no dependency.
        return self.get_derived("unapplied config edited at") if self.get_derived("incomplete config") else None

    def get_potential_available(self, queue: str) -> Mapping[FlavorResource, MilliQuantity]:
        """Return the quota that ClusterQueue `queue` could reserve in an idle cohort."""
        return self.get_derived(("potential available", queue)) or {}

    def get_cohort_cycle(self, queue: str) -> tuple[str, ...]:
        """Return the Cohorts that form a cycle above ClusterQueue `queue`, or an empty tuple."""
        return self.get_derived(("cycle", queue)) or ()

    def get_coverage_gap(self, kind: str, name: str = "", namespace: str = "", since: Timestamp = 0) -> str:
        """Return why a missing record does not prove that the object was absent at `since`, or "" if it does."""
        coverage = self.coverage
        if kind in coverage.unread:
            return coverage.unread[kind]
        if coverage.stale.get(kind, since) < since:
            return "reading them has been failing since before this job was made"
        if name and (malformed := self.get_object(MalformedObject, name, namespace, kind)):
            return f"{name} exists but could not be understood: {malformed.error}"
        return ""

    def get_reference_gap(self, kind: str, name: str = "", namespace: str = "") -> str:
        """Like `get_coverage_gap`, for a kind that most clusters lack, and that a file therefore never marks unread."""
        is_absent_from_file = self.coverage.from_file and not self.list_in_all_namespaces(Record, kind)
        return self.get_coverage_gap(kind, name, namespace) or ("the file holds none" if is_absent_from_file else "")


def memoize_rule[**P, ResultT](
    rule: Callable[Concatenate[ObjectStore, P], ResultT],
) -> Callable[Concatenate[ObjectStore, P], ResultT]:
    """Cache the results of `rule` by its arguments until a value that it read changes.

    The arguments must be hashable and positional: keyword arguments are not passed to `rule`.
    """

    @functools.wraps(rule)
    def call_memoized(store: ObjectStore, /, *args: P.args, **_: P.kwargs) -> ResultT:
        return store.dependencies.get_or_compute((rule, *args), rule, store, *args)

    return call_memoized
