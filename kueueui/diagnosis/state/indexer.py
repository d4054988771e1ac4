"""Applies changed records to the ObjectStore and the OwnerGraph, and maintains the derived values and cohort trees."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from kueueui.diagnosis.rules.priority import find_default_class
from kueueui.diagnosis.state.event_reasons import is_read_by_rules
from kueueui.diagnosis.state.node_capacity import get_max_allocatable
from kueueui.diagnosis.state.node_usage import NodeUsage
from kueueui.diagnosis.state.object_store import ASSUMED_CONFIG, ObjectStore
from kueueui.diagnosis.state.owner_graph import CLUSTER_CONFIG_KINDS, OwnerGraph
from kueueui.diagnosis.state.release import apply_features, build_release_rules, detect_release
from kueueui.diagnosis.state.worker_index import WorkerIndex
from kueueui.records.base import MalformedObject, Record, Timestamp
from kueueui.records.cluster_config import INSTALLATION_KIND, KueueConfig, KueueInstallation, Lease, ResourceQuota
from kueueui.records.jobs import Event, Job, Workload
from kueueui.records.pods import OtherPod, Pod
from kueueui.records.queues import ClusterQueue, Cohort, LocalQueue, ReportedUsage
from kueueui.records.snapshot import Changes
from kueueui.scheduler.resource_node import (
    CohortTree,
    TreeMembers,
    find_queues_in_deep_trees,
    get_cohort_path,
    group_by_cohort_tree,
)

PARENT_KIND = "Parent"  # the ObjectStore kind of every object that creates jobs, such as a CronJob
# If one of these kinds is unread, computed requests and quota may differ from Kueue's.
_FEASIBILITY_KINDS = ("Workload", "ResourceFlavor", "Cohort", "LimitRange", "RuntimeClass", "ConfigMap")
# Allows for leader election and clock skew.
_LEASE_GRACE_SECONDS = 30


class Indexer:
    """The engine's input state, updated incrementally from `Changes`."""

    def __init__(self) -> None:
        self.store = ObjectStore()
        self.owner_graph = OwnerGraph()
        self.trees: dict[str, CohortTree] = {}  # by tree name
        self.cohorts: dict[str, tuple[Cohort, ...]] = {}  # by tree name
        self.tree_names: dict[str, str] = {}  # by ClusterQueue
        self.reported_usage: dict[str, ReportedUsage] = {}  # by ClusterQueue
        self.lease_expires_at: Timestamp | None = None
        self.is_release_pinned = False
        self._object_types: Counter[tuple[str, str]] = Counter()  # of the stored records, by kind and apiVersion
        self._workload_owner_counts: Counter[str] = Counter()  # by kind
        self.node_usage = NodeUsage(self.store)
        self._workers = WorkerIndex(self.store, Indexer)
        self._stored_records: dict[str, Record] = {}  # by UID
        self._tree_members: dict[str, TreeMembers] = {}  # by tree name
        self._changed_namespaces: dict[str, set[str]] = defaultdict(set)  # by kind
        self._updated_queues: set[str] = set()  # the ClusterQueues whose reported usage may have changed
        self._lease: Lease | None = None

    def apply_changes(self, changes: Changes) -> set[str]:
        """Apply `changes`, and return the ClusterQueues whose state must be recomputed.

        These are the deleted queues, the queues of rebuilt trees and, if some Workloads are unread, the queues whose
        reported usage was updated.
        """
        store = self.store
        store.dependencies.advance_clock(changes.now)
        previous_types = set(self._object_types)
        for uid in changes.removed:
            self._remove_record(uid)
        for record in changes.changed:
            self._put_record(record)
        changed_namespaces, self._changed_namespaces = self._changed_namespaces, defaultdict(set)
        updated_queues, self._updated_queues = self._updated_queues, set()
        changed_kinds = changed_namespaces.keys()

        store.set_derived("coverage", changes.coverage)
        if changed_kinds & {"ConfigMap", INSTALLATION_KIND} or self._object_types.keys() != previous_types:
            self._update_release_and_config()
        if "Node" in changed_kinds:
            store.set_derived("max allocatable", get_max_allocatable(store) or None)
        if "PriorityClass" in changed_kinds:
            store.set_derived("default class", find_default_class(store))
        for namespace in changed_namespaces.get("ResourceQuota", ()):
            quotas = tuple(replace(quota, used=()) for quota in store.list_objects(ResourceQuota, namespace))
            store.set_derived(("hard quotas", namespace), quotas or None)
        if changed_kinds & {"Lease", "ConfigMap"}:
            self._lease = self._find_leader_lease()
        self._check_lease(changes)
        if self._workers or changed_kinds & {"WorkerObject", "WorkerStatus"}:
            self._workers.apply_changes(changes)
        has_unread_kinds = any(kind in changes.coverage.unread for kind in _FEASIBILITY_KINDS)
        edited_at = self._find_unapplied_edit()
        store.set_derived("unapplied config edited at", edited_at)
        store.set_derived("incomplete config", has_unread_kinds or store.config is ASSUMED_CONFIG or bool(edited_at))
        dirty_queues = self._rebuild_trees() if changed_kinds & {"ClusterQueue", "Cohort"} else set()
        return dirty_queues | updated_queues if self.has_unread_workloads else dirty_queues

    @property
    def has_unread_workloads(self) -> bool:
        coverage = self.store.coverage
        return coverage.namespaces is not None or "Workload" in coverage.unread

    def _put_record(self, record: Record) -> None:
        if record.kind == "Event":
            if isinstance(record, Event) and is_read_by_rules(record):
                self.owner_graph.put_record(record)
            return
        if isinstance(record, Pod | OtherPod):
            self.node_usage.update_pod(record.uid, record)
            if isinstance(record, Pod):
                self.owner_graph.put_record(record)
            else:
                self.owner_graph.remove_record(record.uid)
            return
        if isinstance(record, Job):
            self.owner_graph.put_record(record)
            if not record.is_parent:
                return
            name = f"{record.kind}/{record.name}"
            record = replace(record, kind=PARENT_KIND, name=name, active_pods=0, ready_pods=0)
        elif isinstance(record, Workload) or (
            isinstance(record, MalformedObject) and record.kind not in CLUSTER_CONFIG_KINDS
        ):
            self.owner_graph.put_record(record)
        elif isinstance(record, ClusterQueue):
            # Reported usage changes with every admission, and must not invalidate the jobs that read the queue.
            self.reported_usage[record.name] = record.reported_usage or ReportedUsage()
            self._updated_queues.add(record.name)
            record = replace(record, reported_usage=None)
        elif isinstance(record, LocalQueue):  # likewise, every sampling interval
            self.store.set_derived(("consumed usage", record.uid), record.consumed)
            record = replace(record, consumed=None)
        if (previous := self._stored_records.get(record.uid)) != record:
            self._object_types[record.kind, record.api_version] += 1
            self._count_workload_owner(record, 1)
            if previous:
                self._uncount_type(previous)
            self._stored_records[record.uid] = record
            self._changed_namespaces[record.kind].add(record.namespace)
            self.store.put_record(record)

    def _remove_record(self, uid: str) -> None:
        self.owner_graph.remove_record(uid)
        self.node_usage.update_pod(uid, None)
        if record := self._stored_records.pop(uid, None):
            self._uncount_type(record)
            self._changed_namespaces[record.kind].add(record.namespace)
            self.store.remove_record(record)
            self.store.set_derived(("consumed usage", uid), None)

    def _count_workload_owner(self, record: Record, delta: int) -> None:
        if isinstance(record, Workload) and record.owners:
            kind = record.owners[0].kind
            self._workload_owner_counts[kind] = count = self._workload_owner_counts[kind] + delta
            if count <= 1:
                self.store.set_derived(("has workloads", kind), bool(count) or None)

    def _uncount_type(self, record: Record) -> None:
        self._count_workload_owner(record, -1)
        object_type = record.kind, record.api_version
        self._object_types[object_type] -= 1
        if not self._object_types[object_type]:
            del self._object_types[object_type]

    def _update_release_and_config(self) -> None:
        store = self.store
        config = min(store.list_in_all_namespaces(KueueConfig, "ConfigMap"), key=_get_config_order, default=None)
        if not self.is_release_pinned:
            installation = next(iter(store.list_objects(KueueInstallation)), None)
            release = detect_release(installation, config, self._object_types)
            store.set_derived("release rules", build_release_rules(release))
        store.set_derived("config", config and apply_features(config, store.features))

    def _find_leader_lease(self) -> Lease | None:
        """Return the most recently renewed Lease with the name that Kueue's configuration specifies."""
        if not self.store.config.elects_leader:  # a Lease from an earlier configuration is never renewed
            return None
        name = self.store.config.lease_name
        leases = [lease for lease in self.store.list_in_all_namespaces(Lease) if lease.name == name]
        return max(leases, key=lambda lease: lease.renewed_at or 0, default=None)

    def _check_lease(self, changes: Changes) -> None:
        """Mark Kueue as down if its Lease had expired when last read; otherwise set `lease_expires_at`."""
        lease, now = self._lease, changes.now
        down_since = self.lease_expires_at = None
        if lease and lease.renewed_at:
            expires_at = lease.renewed_at + lease.duration_seconds + _LEASE_GRACE_SECONDS
            checked_at = min(now, changes.lease_checked_at or now, changes.coverage.stale.get("Lease", now))
            if checked_at > expires_at:
                down_since = lease.renewed_at
            else:
                self.lease_expires_at = max(expires_at, now) + 1
        self.store.set_derived("kueue down since", down_since)

    def _find_unapplied_edit(self) -> Timestamp | None:
        """Return the time of the ConfigMap's last edit, if the active controller started before that."""
        installation = next(iter(self.store.list_objects(KueueInstallation)), None)
        start_times = installation.replica_start_times if installation else {}
        if lease := self._lease:
            started_at = start_times.get(lease.holder) or lease.acquired_at  # a standby starts before it leads
        elif not self.store.config.elects_leader or self.store.get_coverage_gap("Lease"):
            started_at = max(start_times.values(), default=None)
        else:
            return None  # no replica leads, whatever the pods' status says
        edited_at = self.store.config.edited_at
        is_unapplied = edited_at and started_at and started_at < edited_at and not self.store.kueue_down_since
        return edited_at if is_unapplied else None

    def _rebuild_trees(self) -> set[str]:
        """Rebuild the cohort trees whose quotas changed. Return their ClusterQueues, and the edited or deleted ones."""
        store = self.store
        cohorts = {cohort.name: cohort for cohort in store.list_objects(Cohort)}
        members = group_by_cohort_tree(store.list_objects(ClusterQueue), cohorts)
        store.set_derived("has cohorts", bool(cohorts))
        store.set_derived("deep queues", find_queues_in_deep_trees(store.list_objects(ClusterQueue), cohorts) or None)
        tree_names = {queue.name: tree_name for tree_name, (queues, _) in members.items() for queue in queues}
        dirty_queues = self.tree_names.keys() - tree_names.keys()
        for queue_name in dirty_queues:
            self.reported_usage.pop(queue_name, None)
            for prefix in ("potential available", "lendable", "cycle"):
                store.set_derived((prefix, queue_name), None)
        self.tree_names = tree_names
        self.trees = {
            name: tree
            for name, tree in self.trees.items()
            if name in members and _get_quota_inputs(self._tree_members[name]) == _get_quota_inputs(members[name])
        }
        self.cohorts = {name: tree_cohorts for name, (_, tree_cohorts) in members.items()}
        self._tree_members = members
        for tree_name, (queues, tree_cohorts) in members.items():
            for queue in queues:
                _, cycle = get_cohort_path(queue.cohort, cohorts)
                store.set_derived(("cycle", queue.name), cycle or None)
            is_standalone = tree_name.startswith("ClusterQueue/")
            specs = tuple(replace(queue, cohort="") for queue in queues) if is_standalone else queues
            if tree := self.trees.get(tree_name):
                edited_specs = {spec.name: spec for spec in specs if spec != tree.specs[spec.name]}
                tree.specs = tree.specs | edited_specs  # the tree's copies share the previous dict
                dirty_queues.update(edited_specs)
                continue
            tree = self.trees[tree_name] = CohortTree(specs, tree_cohorts)
            for queue in queues:
                store.set_derived(("potential available", queue.name), tree.get_potential_available(queue.name))
                store.set_derived(("lendable", queue.name), tree.get_potential_without_borrowing_limit(queue.name))
                dirty_queues.add(queue.name)
        return dirty_queues


def _get_quota_inputs(members: TreeMembers) -> object:
    """Return what a CohortTree's nodes are built from. Its ClusterQueues' other fields are only in `specs`."""
    queues, cohorts = members
    return [(queue.name, queue.cohort, queue.groups, queue.fair_weight) for queue in queues], cohorts


def _get_config_order(config: KueueConfig) -> tuple[bool, float]:
    """Return the sort key that selects among several configurations: Kueue's default namespace first, then newest."""
    return config.namespace != ASSUMED_CONFIG.namespace, -config.created_at
