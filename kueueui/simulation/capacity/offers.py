"""Reports what would start now in each LocalQueue, by submitting hypothetical jobs to the scheduler."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from operator import attrgetter
from typing import NamedTuple

from kueueui.diagnosis.cause_factories import build_record_ref
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.render.redaction import redact_queue_suggestion
from kueueui.diagnosis.rules.priority import POD_PRIORITY_CLASS_KIND, WORKLOAD_PRIORITY_CLASS_KIND
from kueueui.diagnosis.rules.queue_resolution import is_topology_enabled, resolve_queue
from kueueui.diagnosis.state.node_capacity import list_flavor_nodes
from kueueui.formatting import format_list, format_quoted_list, format_resource_name, format_taint
from kueueui.records.capacity import FlavorCapacity, Gang, Offer, OfferMode, QueueCapacity
from kueueui.records.cluster_config import PriorityClass
from kueueui.records.multikueue import MULTIKUEUE_CONTROLLER
from kueueui.records.pods import HOSTNAME_LABEL, Node
from kueueui.records.queues import (
    PROVISIONING_CONTROLLER,
    AdmissionCheck,
    ClusterQueue,
    FlavorQuotas,
    LocalQueue,
    ResourceFlavor,
    Topology,
)
from kueueui.records.snapshot import Snapshot
from kueueui.records.verdict import Ref
from kueueui.scheduler.preemption import can_preempt
from kueueui.simulation.capacity.flavor_search import FlavorSearch, NodeFit, list_tolerations
from kueueui.simulation.capacity.node_loads import NodeLoad, compute_node_loads
from kueueui.simulation.capacity.trial_scheduler import TrialScheduler
from kueueui.simulation.check.sandbox import Sandbox
from kueueui.simulation.check.scheduler_run import SchedulerRun

MAX_POD_SIZE = 100_000
# A search for the largest gang that preempts takes seconds in a cohort tree with more holders, so it must be asked for.
MAX_HOLDERS_FOR_DEFAULT_GANGS = 300
_MODES: tuple[OfferMode, ...] = ("own-quota", "borrowing", "preempting")
_MAX_USER_PRIORITY = 1_000_000_000  # higher values are reserved for the system's classes


class CapacityQuery(NamedTuple):
    resource: str = ""  # empty for each flavor's accelerators, or else its CPU
    pod_size: int = 0  # of the gangs, in whole units; 0 for both one unit and the largest pod


class CapacityReporter:
    """`sandbox` needs the cohort trees of the reported LocalQueues. Discard the reporter after any exception."""

    def __init__(
        self, sandbox: Sandbox, load_node_loads: Callable[[], Mapping[str, NodeLoad]], query: CapacityQuery
    ) -> None:
        self._sandbox, self._store, self._query = sandbox, sandbox.store, query
        self._load_node_loads = load_node_loads
        self._scheduler_run = SchedulerRun(sandbox)
        self._schedulers: dict[str, TrialScheduler] = {}  # by cohort tree name
        self._node_fits: dict[tuple[str, str], NodeFit] = {}  # by flavor and resource

    def build_report(self, local_queue: LocalQueue) -> QueueCapacity:
        names = local_queue.namespace, local_queue.name, local_queue.cluster_queue
        resolution = resolve_queue(self._store, local_queue.namespace, local_queue.name)
        queue = self._store.get_object(ClusterQueue, local_queue.cluster_queue)
        if resolution is None:
            return QueueCapacity(*names, problems=("The LocalQueue no longer exists.",))
        if resolution.causes or queue is None:
            return QueueCapacity(
                *names, problems=tuple(redact_queue_suggestion(cause).message for cause in resolution.causes)
            )
        if queue.cohort and "Cohort" in self._store.coverage.unread and not self._store.coverage.from_file:
            return QueueCapacity(*names, problems=("Cohorts could not be read, so its free quota is not known.",))
        if not (scheduler := self._get_scheduler(queue.name)):
            is_down = self._sandbox.engine.shared_state.cluster.kueue_down_since is not None
            problem = (
                "Kueue is not running." if is_down else "Kueue admits no job until an earlier one's pods are ready."
            )
            return QueueCapacity(*names, problems=(problem,))
        capacities = (
            self._build_flavor_capacity(scheduler, local_queue, quotas, resource)
            for group in queue.groups
            for quotas in group.flavors
            for resource in self._select_resources(scheduler, queue.name, quotas)
        )
        flavors = tuple(filter(None, capacities))
        notes = (*self._iter_notes(scheduler, queue), *_iter_exhausted_quota_notes(scheduler, queue, flavors))
        return QueueCapacity(*names, flavors=flavors, notes=notes)

    def _get_scheduler(self, queue_name: str) -> TrialScheduler | None:
        tree_name = self._sandbox.engine.shared_state.queues[queue_name].cohort_tree
        if tree_name not in self._schedulers:
            if not (scheduler := self._scheduler_run.get_idle_scheduler(queue_name)):
                return None
            self._schedulers[tree_name] = TrialScheduler(self._sandbox, scheduler)
        return self._schedulers[tree_name]

    def _iter_notes(self, scheduler: TrialScheduler, queue: ClusterQueue) -> Iterator[str]:
        coverage = self._store.coverage
        if can_preempt(queue.preemption) and not self._list_pod_sizes(scheduler, "preempting", 1):
            yield "Its cohort runs many jobs. Give a pod size to find the largest gangs that would start by preempting."
        if not (scheduler.is_complete and self._scheduler_run.is_complete):
            yield "Its cohort is too large to simulate in full, so other waiting jobs may take the offered quota first."
        if queue.checks:
            names = format_quoted_list(rule.name for rule in queue.checks)
            yield f"A job gets quota now, and may then have to pass the admission check {names}."
        if "Workload" in coverage.unread or coverage.namespaces is not None:
            yield "Some Workloads were not read. They may be ahead in the queue, and none is counted as preemptible."
        if coverage.stale.keys() & {"Workload", "ClusterQueue", "Node", "Pod"}:
            yield "The cluster cannot be read now, so this may be out of date."
        if self._store.unapplied_config_edited_at:
            yield "Kueue has not restarted since its ConfigMap was edited, and these offers assume the new settings."
        if self._store.get_coverage_gap("Node"):
            yield "Nodes were not read, so only quota is considered, and flavors with a Topology are omitted."

    def _select_resources(self, scheduler: TrialScheduler, queue_name: str, quotas: FlavorQuotas) -> list[str]:
        maximum = scheduler.snapshot.tree.get_potential_available(queue_name)
        names = [quota.resource for quota in quotas.quotas if maximum[quotas.flavor, quota.resource]]
        # A job requests the input of a transformation, and never its outputs.
        for transformation in self._store.config.transformations:
            outputs = {resource for resource, _ in transformation.outputs}
            if not outputs.isdisjoint(names):
                names = [*(name for name in names if name not in outputs or "/" not in name), transformation.input]
        names = list(dict.fromkeys(names))
        if self._query.resource:
            return [name for name in names if name == self._query.resource]
        return [name for name in names if "/" in name] or [name for name in names if name == "cpu"]

    @cached_property
    def _node_loads(self) -> Mapping[str, NodeLoad]:
        return self._load_node_loads()

    def _get_node_fit(self, flavor: ResourceFlavor, resource: str, nodes: Iterable[Node]) -> NodeFit:
        if (flavor.name, resource) not in self._node_fits:
            loads = [self._node_loads[node.name] for node in nodes if node.name in self._node_loads]
            tolerations = flavor.tolerations + list_tolerations(flavor, resource)
            self._node_fits[flavor.name, resource] = NodeFit(loads, tolerations)
        return self._node_fits[flavor.name, resource]

    def _provides_nodes(self, queue: ClusterQueue, flavor: str) -> bool:
        """Return whether an admission check adds nodes for the job, or sends it to another cluster."""
        rules = (rule for rule in queue.checks if not rule.flavors or flavor in rule.flavors)
        checks = filter(None, (self._store.get_object(AdmissionCheck, rule.name) for rule in rules))
        return any(check.controller in (MULTIKUEUE_CONTROLLER, PROVISIONING_CONTROLLER) for check in checks)

    def _build_flavor_capacity(
        self, scheduler: TrialScheduler, local_queue: LocalQueue, quotas: FlavorQuotas, resource: str
    ) -> FlavorCapacity | None:
        store, tree = self._store, scheduler.snapshot.tree
        queue = tree.specs[local_queue.cluster_queue]
        if not (flavor := store.get_object(ResourceFlavor, quotas.flavor)):
            return None
        topology = store.get_object(Topology, flavor.topology) if flavor.topology else None
        levels = topology.levels if topology and is_topology_enabled(store) else ()
        provides_nodes = self._provides_nodes(queue, flavor.name)
        if levels and not provides_nodes and store.get_coverage_gap("Node"):
            return None
        nodes = [] if provides_nodes else list_flavor_nodes(store, flavor)
        node_sizes = Counter(filter(None, (dict(node.allocatable).get(resource) for node in nodes)))
        get_node_fit = partial(self._get_node_fit, flavor, resource, nodes) if node_sizes and not levels else None
        search = FlavorSearch(
            store,
            scheduler,
            local_queue,
            flavor,
            resource,
            levels=levels,
            node_sizes=node_sizes,
            get_node_fit=get_node_fit,
        )
        required_levels = () if provides_nodes else tuple(level for level in levels if level != HOSTNAME_LABEL)
        available = tree.get_available(queue.name)
        return FlavorCapacity(
            flavor=flavor.name,
            resource=resource,
            node_selector=dict(flavor.node_labels),
            taints=tuple(map(format_taint, flavor.taints)),
            requires_topology=bool(levels),
            checks_nodes=bool(node_sizes or (levels and not provides_nodes)),
            available={quota.resource: available[flavor.name, quota.resource] / 1000 for quota in quotas.quotas},
            offers=self._list_offers(scheduler, queue, search, required_levels),
        )

    def _list_offers(
        self, scheduler: TrialScheduler, queue: ClusterQueue, search: FlavorSearch, levels: tuple[str, ...]
    ) -> tuple[Offer, ...]:
        """List the first offer, and each later one that adds to those with no higher priority and no later mode."""
        offers: list[Offer] = []
        for mode in _MODES:
            if (mode == "borrowing" and not queue.cohort) or (
                mode == "preempting" and not can_preempt(queue.preemption)
            ):
                continue
            priorities = self._list_priorities(scheduler)
            # Without preemption, a priority only decides who goes first among the jobs that Kueue is attempting.
            for priority, class_ref in priorities[
                : None if mode == "preempting" or scheduler.has_active_workloads else 1
            ]:
                largest_pod = search.find_largest_pod(mode, priority)
                gangs = (
                    Gang(search.find_largest_gang(mode, priority, pod_size, level), pod_size, level or None)
                    for pod_size in self._list_pod_sizes(scheduler, mode, largest_pod)
                    if 0 < pod_size <= largest_pod
                    for level in ("", *levels)
                )
                offer = Offer(mode, priority, class_ref, largest_pod, tuple(gang for gang in gangs if gang.pod_count))
                if not any(other.priority <= priority and _includes_offer(other, offer) for other in offers):
                    offers.append(offer)
        return tuple(offers)

    def _list_pod_sizes(self, scheduler: TrialScheduler, mode: OfferMode, largest_pod: int) -> list[int]:
        if self._query.pod_size:
            return [self._query.pod_size]
        if mode != "preempting":
            return list(dict.fromkeys([largest_pod, 1]))
        return [largest_pod] if scheduler.holder_count <= MAX_HOLDERS_FOR_DEFAULT_GANGS else []

    def _list_priorities(self, scheduler: TrialScheduler) -> list[tuple[int, Ref | None]]:
        """List the default priority, and each higher class that compares differently with some competing job."""
        default_class: PriorityClass | None = self._store.get_derived("default class")
        candidates: list[tuple[int, Ref | None]] = [(default_class.value if default_class else 0, None)]
        kinds = WORKLOAD_PRIORITY_CLASS_KIND, POD_PRIORITY_CLASS_KIND
        classes = [item for kind in kinds for item in self._store.list_in_all_namespaces(PriorityClass, kind)]
        for item in sorted(classes, key=lambda item: (item.value, kinds.index(item.kind), item.name)):
            if item.value > candidates[0][0] and (item.kind == kinds[0] or item.value <= _MAX_USER_PRIORITY):
                candidates.append((item.value, build_record_ref(item)))
        distinct: dict[tuple[int, int], tuple[int, Ref | None]] = {}
        for priority, class_ref in candidates:
            rank = bisect_left(scheduler.priorities, priority), bisect_right(scheduler.priorities, priority)
            distinct.setdefault(rank, (priority, class_ref))
        return list(distinct.values())


def _iter_exhausted_quota_notes(
    scheduler: TrialScheduler, queue: ClusterQueue, capacities: Iterable[FlavorCapacity]
) -> Iterator[str]:
    """An offer's pods request one resource, while most real pods also request CPU and memory."""
    available = scheduler.snapshot.tree.get_available(queue.name)
    for capacity in capacities:
        if not any(offer.largest_pod and offer.mode != "preempting" for offer in capacity.offers):
            continue
        exhausted = []
        for resource in ("cpu", "memory"):
            amounts = {flavor: amount for (flavor, name), amount in available.items() if name == resource}
            # A resource of another resource group can come from any flavor of that group.
            if amounts and not amounts.get(capacity.flavor, max(amounts.values())):
                exhausted.append(format_resource_name(resource))
        if exhausted:
            yield (
                f'No {format_list(exhausted, conjunction="or")} quota is free for the flavor "{capacity.flavor}", '
                "so its offers hold only for pods that request none."
            )


def _includes_offer(offer: Offer, other: Offer) -> bool:
    def includes_gang(gang: Gang) -> bool:
        return any(
            item.topology_level == gang.topology_level
            and item.pod_size >= gang.pod_size
            and item.pod_count >= gang.pod_count
            for item in offer.gangs
        )

    return offer.largest_pod >= other.largest_pod and all(map(includes_gang, other.gangs))


def report_snapshot_capacity(
    snapshot: Snapshot, query: CapacityQuery, namespace: str = "", name: str = ""
) -> list[QueueCapacity]:
    """Report on the LocalQueues of `snapshot`. An empty `namespace` or `name` matches any."""
    sandbox = Sandbox(diagnose_snapshot(snapshot), snapshot.records)

    def load_node_loads() -> dict[str, NodeLoad]:
        return compute_node_loads(
            sandbox.store.list_objects(Node),
            snapshot.records,
            [job for job in sandbox.engine.diagnoses.values() if job.phase == "reserved"],
            lambda uids: (record for record in snapshot.records if record.uid in uids),
        )

    reporter = CapacityReporter(sandbox, load_node_loads, query)
    return [
        reporter.build_report(queue)
        for queue in sorted(sandbox.store.list_in_all_namespaces(LocalQueue), key=attrgetter("namespace", "name"))
        if namespace in ("", queue.namespace) and name in ("", queue.name)
    ]
