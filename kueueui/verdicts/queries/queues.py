"""Reports on the cohorts, ClusterQueues and LocalQueues that are visible in a scope."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal

from django.db.models import Count
from msgspec.structs import replace

from kueueui.diagnosis.cause_factories import build_record_ref
from kueueui.diagnosis.engine import diagnose_snapshot
from kueueui.diagnosis.queues.fair_shares import rank_local_queues
from kueueui.diagnosis.queues.usage_summary import get_total_usage
from kueueui.diagnosis.render import contention
from kueueui.diagnosis.render.redaction import redact_queue_suggestion
from kueueui.diagnosis.rules.queue_resolution import resolve_queue
from kueueui.mirror.queries import decode_records, find_record, get_live_objects, load_records
from kueueui.mirror.status import get_current_status
from kueueui.records.base import FlavorResource, MilliQuantity, Timestamp
from kueueui.records.estimate import Accuracy
from kueueui.records.fair_share import FairShare, LocalQueueShare, QueueFairShare
from kueueui.records.queue_state import Catalog, CohortState, QueueState, QuotaState, SharedState
from kueueui.records.queues import Cohort, LocalQueue
from kueueui.records.snapshot import Snapshot
from kueueui.records.verdict import Cause, Finding, Ref, ResponseStruct
from kueueui.scheduler.resource_node import CohortTree, ResourceNode
from kueueui.verdicts.queries.fair_shares import FairShareReader
from kueueui.verdicts.queries.input_cache import InputCache
from kueueui.verdicts.queries.jobs import select_unfinished_rows
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.store.estimates import get_accuracy
from kueueui.verdicts.store.queue_state import load_catalog, load_shared_state
from kueueui.verdicts.store.serialization import sanitize_text

type Health = Literal["active", "jammed", "held", "inactive", "unknown"]
type Strategy = Literal["StrictFIFO", "BestEffortFIFO"]
_STOPPED_CODES = ("cluster-queue-stopped", "local-queue-stopped")
# Without these kinds, jobs cannot be attributed to queues, so job counts are lower bounds.
_JOB_COUNT_KINDS = ("LocalQueue", "Workload")


class JobCounts(ResponseStruct, frozen=True):
    """Of the jobs that the caller may see."""

    blocked: int = 0
    waiting: int = 0
    running: int = 0


class Share(ResponseStruct, frozen=True):
    """One flavor's resource, in cores, bytes or units. Every tenant's use counts."""

    flavor: str
    resource: str
    nominal: float
    used: float
    borrowed: float


class QueueShare(Share, frozen=True):
    # These four are null if the queue is in a cohort and Cohorts cannot be read.
    lent: float | None  # unused nominal quota that other queues are currently borrowing
    lendable: float | None  # unused nominal quota that other queues may still borrow
    available: float | None
    maximum: float | None
    borrowing_limit: float | None
    lending_limit: float | None


class CohortReport(ResponseStruct, frozen=True):
    name: str
    parent: str | None
    quota: tuple[Share, ...]  # the totals of the cohort's subtree; empty if Cohorts cannot be read
    fair_share: FairShare | None = None  # null without fair sharing, and for a root


class ClusterQueueReport(ResponseStruct, frozen=True):
    name: str
    cohort: str | None
    strategy: Strategy
    health: Health
    problems: tuple[Cause, ...]
    jobs: JobCounts
    has_all_jobs: bool  # false if `jobs` are lower bounds, because Workloads or LocalQueues cannot be read
    quota: tuple[QueueShare, ...]
    fair_share: QueueFairShare | None  # null without fair sharing or a cohort, or if Cohorts cannot be read


class LocalQueueReport(ResponseStruct, frozen=True):
    namespace: str
    name: str
    cluster_queue: str
    health: Health
    problems: tuple[Cause, ...]
    jobs: JobCounts
    has_all_jobs: bool
    fair_share: LocalQueueShare | None  # null unless its ClusterQueue admits by usage, and Kueue has reported some


_tree_reports_cache = InputCache[dict[str, CohortReport]]()  # by tree name


def _classify_health(problems: Sequence[Cause], is_uncertain: bool, is_kueue_down: bool) -> Health:
    codes = {problem.code for problem in problems}
    if is_kueue_down or codes - {*_STOPPED_CODES, "behind-queue-head"}:
        return "inactive"
    if codes.intersection(_STOPPED_CODES):
        return "held"
    if codes:
        return "jammed"
    return "unknown" if is_uncertain else "active"


def _build_queue_share(quota: QuotaState, available: MilliQuantity, in_cohort: bool) -> QueueShare:
    unused = max(0, quota.nominal - quota.used) if in_cohort else 0
    lent = max(0, unused - available)
    max_lendable = unused if quota.lending_limit is None else min(unused, quota.lending_limit)
    return QueueShare(
        *quota.flavor_resource,
        nominal=quota.nominal / 1000,
        used=quota.used / 1000,
        borrowed=max(0, quota.used - quota.nominal) / 1000 if in_cohort else 0,
        lent=lent / 1000,
        lendable=max(0, max_lendable - lent) / 1000,
        available=available / 1000,
        maximum=quota.maximum / 1000,
        borrowing_limit=None if quota.borrowing_limit is None else quota.borrowing_limit / 1000,
        lending_limit=None if quota.lending_limit is None else quota.lending_limit / 1000,
    )


def _list_quotas(state: QueueState) -> tuple[QuotaState, ...]:
    """Return the queue's quotas, and a zero quota for each flavor resource that was removed while jobs hold it."""
    configured = {quota.flavor_resource for quota in state.quotas}
    removed = (
        QuotaState(holders.flavor_resource, 0, 0, used=get_total_usage(holders), borrowing_limit=0, lending_limit=0)
        for holders in state.holders
        if holders.flavor_resource not in configured
    )
    return (*state.quotas, *removed)


def _omit_cohort_amounts(share: QueueShare) -> QueueShare:
    return replace(share, lent=None, lendable=None, available=None, maximum=None)


def is_in_cohort(queue_state: QueueState) -> bool:
    """Return whether the ClusterQueue belongs to a valid cohort tree. False if its ancestors form a cycle."""
    return queue_state.cohort_tree.startswith("Cohort/")


def _add_quantities(totals: Counter[FlavorResource], quantities: Iterable[tuple[FlavorResource, int]]) -> None:
    for flavor_resource, quantity in quantities:
        totals[flavor_resource] = totals.get(flavor_resource, 0) + quantity


def _build_tree_reports(cohorts: Sequence[Cohort], queue_states: Sequence[QueueState]) -> dict[str, CohortReport]:
    """Report on the cohorts of one tree, by name."""
    tree = CohortTree((state.queue for state in queue_states), cohorts)
    cohort_names = {node: name for name, node in tree.cohorts.items()}
    nominal: dict[ResourceNode, Counter[FlavorResource]] = defaultdict(Counter)
    used: dict[ResourceNode, Counter[FlavorResource]] = defaultdict(Counter)
    for state in queue_states:
        usage = [(quota.flavor_resource, quota.used) for quota in _list_quotas(state)]
        tree.add_usage(state.queue.name, usage)
        if cohort := tree.queues[state.queue.name].parent:
            _add_quantities(used[cohort], usage)
    for node in [*tree.queues.values(), *reversed(cohort_names)]:  # children before their parents
        own_quotas = [(flavor_resource, quota.nominal) for flavor_resource, quota in node.quotas.items()]
        _add_quantities(nominal[node.parent if node.is_queue and node.parent else node], own_quotas)
        if node.parent and not node.is_queue:
            _add_quantities(nominal[node.parent], nominal[node].items())
            _add_quantities(used[node.parent], used[node].items())
    reports = {}
    for node, name in cohort_names.items():
        shares = tuple(
            Share(
                *flavor_resource,
                nominal=nominal[node][flavor_resource] / 1000,
                used=used[node][flavor_resource] / 1000,
                borrowed=max(0, -tree.get_unused_quota(node, flavor_resource)) / 1000 if node.parent else 0,
            )
            for flavor_resource in sorted({*nominal[node], *used[node]})
        )
        reports[name] = CohortReport(name, cohort_names[node.parent] if node.parent else None, shares)
    return reports


def _list_tree_reports(
    tree: CohortState, queue_states: Sequence[QueueState], visible_queues: Container[str] | None
) -> list[CohortReport]:
    """Report on the cohorts of `tree` that are ancestors of `visible_queues`, or on all of them if it is None."""
    cohort_names: set[str] = set()
    if visible_queues is not None:
        cohort_names = {state.queue.cohort for state in queue_states if state.queue.name in visible_queues}
        if not cohort_names:
            return []
    inputs = tree.cohorts, queue_states
    reports = _tree_reports_cache.get_or_compute(tree.name, inputs, lambda: _build_tree_reports(*inputs))
    for name, report in reversed(reports.items()):  # children before their parents
        if name in cohort_names and report.parent:
            cohort_names.add(report.parent)
    return [report for name, report in reports.items() if visible_queues is None or name in cohort_names]


def narrow_to_namespace(scope: Scope, namespace: str) -> Scope:
    """Return a scope with only the current tenant of `namespace`, which must be in `scope`."""
    if scope.tenants is not None:
        return Scope({namespace: scope.tenants[namespace]})
    record = find_record("Namespace", "", namespace)
    return Scope({namespace: record.uid if record else namespace})


class QueueReader:
    """Builds reports on the LocalQueues in `scope` and on the ClusterQueues that they point to.

    `queue_names` limits the reader to some ClusterQueues. That is faster, but its cohort reports are then incomplete.
    """

    def __init__(self, scope: Scope, queue_names: Sequence[str] | None = None) -> None:
        self.scope = scope
        self._queue_names = queue_names
        self.shared_state = load_shared_state(queue_names)

    @cached_property
    def _catalog(self) -> Catalog:
        return load_catalog()

    @cached_property
    def local_queues(self) -> list[LocalQueue]:
        names = self._queue_names
        return [
            queue
            for queue in self._catalog.local_queues
            if (names is None or queue.cluster_queue in names) and self.scope.can_see(queue.namespace)
        ]

    @cached_property
    def visible_queues(self) -> dict[str, QueueState]:
        if self.scope.is_cluster_wide:
            return self.shared_state.queues
        reachable = {queue.cluster_queue for queue in self.local_queues}
        return {name: state for name, state in self.shared_state.queues.items() if name in reachable}

    @cached_property
    def _unread_kinds(self) -> Container[str]:
        return get_current_status().coverage.unread

    @cached_property
    def fair_shares(self) -> FairShareReader:
        """Empty if Cohorts cannot be read, since a share depends on the whole tree."""
        is_known = self.shared_state.cluster.fair_sharing and "Cohort" not in self._unread_kinds
        if not is_known:
            return FairShareReader(SharedState(), None)
        return FairShareReader(self.shared_state, list_reachable_queues(self.scope))

    @cached_property
    def local_queue_shares(self) -> dict[tuple[str, str], LocalQueueShare]:
        """By namespace and name, for the LocalQueues in the scope whose ClusterQueue admits by usage."""
        ranked = (item for state in self.visible_queues.values() for item in rank_local_queues(state).items())
        return {key: share for key, share in ranked if self.scope.can_see(key[0])}

    @property
    def has_all_jobs(self) -> bool:
        return not any(kind in self._unread_kinds for kind in _JOB_COUNT_KINDS)

    @property
    def _is_kueue_down(self) -> bool:
        return self.shared_state.cluster.kueue_down_since is not None

    @cached_property
    def _finding_messages(self) -> dict[Ref, set[str]]:
        """The messages of all findings, by the object that they are about."""
        messages: dict[Ref, set[str]] = {}
        for finding in self._catalog.findings:
            messages.setdefault(finding.subject, set()).add(finding.message)
        return messages

    @cached_property
    def _findings(self) -> dict[tuple[Ref, str], Finding]:
        return {(finding.subject, finding.code): finding for finding in self._catalog.findings}

    def _merge_finding(self, queue: LocalQueue, cause: Cause) -> Cause:
        """Prefer the stored finding's advice, which was derived from all objects and so can suggest a close match."""
        finding = self._findings.get((build_record_ref(queue), cause.code))
        if finding and not self.scope.is_cluster_wide:
            finding = redact_queue_suggestion(finding)
        return (
            replace(cause, message=finding.message, objects=finding.objects, remedies=finding.remedies)
            if finding
            else cause
        )

    def _count_jobs(self, *group_by: str, **lookup: Any) -> dict[tuple[str, ...], JobCounts]:
        """Count by `group_by`. With a lookup by tenant, the SQL groups by that first, to follow its index."""
        jobs = select_unfinished_rows(self.scope).filter(**lookup)
        index_prefix = ["tenant"] if "tenant__in" in lookup else []
        state_counts: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        groups = jobs.values_list(*index_prefix, *group_by, "state")
        for *key, state, job_count in groups.annotate(job_count=Count("*")):
            state_counts[tuple(key[len(index_prefix) :])][state] += job_count
        return defaultdict(JobCounts, {key: JobCounts(**counts) for key, counts in state_counts.items()})

    def _get_problems(self, state: QueueState) -> tuple[tuple[Cause, ...], bool]:
        """Return the ClusterQueue's confirmed problems, and whether any unconfirmed ones were omitted.

        A "-missing" fault without a matching finding is unconfirmed: the missing object's kind could not be read.
        """
        queue = state.queue
        problems = [
            fault
            for fault in state.faults
            if not fault.code.endswith("-missing")
            or fault.message in self._finding_messages.get(build_record_ref(queue), ())
        ]
        is_uncertain = len(problems) < len(state.faults)
        if state.blocked_head:
            redactor = contention.JobRedactor(self.scope.can_see)
            head = redactor.format_name_with_usage(state.blocked_head)
            cause = contention.build_behind_head_cause(state, queue.name, True, redactor)
            message = f"Jobs start strictly in order here, so none can pass {head}, which can never start."
            problems.append(replace(cause, message=message))
        return tuple(problems), is_uncertain

    def get_estimate_accuracy(self, cluster_queue: str) -> Accuracy | None:
        """Return the accuracy of past start estimates. None if there is no data or `cluster_queue` is not visible."""
        return get_accuracy(cluster_queue) if cluster_queue in self.visible_queues else None

    def _build_shares(self, state: QueueState) -> tuple[QueueShare, ...]:
        available, in_cohort = self.shared_state.get_available(state.queue.name), is_in_cohort(state)
        shares = (
            _build_queue_share(quota, available.get(quota.flavor_resource, 0), in_cohort)
            for quota in _list_quotas(state)
        )
        # An unread Cohort may have a parent, quota and limits.
        return tuple(map(_omit_cohort_amounts, shares) if in_cohort and "Cohort" in self._unread_kinds else shares)

    def build_cluster_queue_reports(self) -> list[ClusterQueueReport]:
        has_every_queue = self.scope.is_cluster_wide and self._queue_names is None
        lookup = {} if has_every_queue else {"cluster_queue__in": self.visible_queues}
        job_counts = self._count_jobs("cluster_queue", **lookup)
        reports = []
        for name, state in self.visible_queues.items():
            problems, is_uncertain = self._get_problems(state)
            reports.append(
                ClusterQueueReport(
                    name=name,
                    cohort=state.queue.cohort or None,
                    strategy="StrictFIFO" if state.queue.strict_fifo else "BestEffortFIFO",
                    health=_classify_health(problems, is_uncertain, self._is_kueue_down),
                    problems=problems,
                    jobs=job_counts[name,],
                    has_all_jobs=self.has_all_jobs,
                    quota=self._build_shares(state),
                    fair_share=self.fair_shares.get_queue_share(name),
                )
            )
        return reports

    def build_cohort_reports(self) -> list[CohortReport]:
        """Report on the cohorts that are ancestors of the visible ClusterQueues, or on all for a cluster-wide scope."""
        states_by_tree = defaultdict(list)
        for state in self.shared_state.queues.values():
            if is_in_cohort(state):
                states_by_tree[state.cohort_tree].append(state)
        cohort_trees = self.shared_state.cohort_trees
        visible_queues = None if self.scope.is_cluster_wide else self.visible_queues
        reports = [
            replace(report, quota=())
            if "Cohort" in self._unread_kinds
            else replace(report, fair_share=self.fair_shares.get_cohort_share(report.name))
            for tree, queue_states in states_by_tree.items()
            if tree in cohort_trees
            for report in _list_tree_reports(cohort_trees[tree], queue_states, visible_queues)
        ]
        if self.scope.is_cluster_wide:
            # A tree without a ClusterQueue has no stored state.
            reported_names = {report.name for report in reports}
            cohorts = [
                record
                for record in load_records(["Cohort"])
                if isinstance(record, Cohort) and record.name not in reported_names
            ]
            reports += (
                report for report in _build_tree_reports(cohorts, ()).values() if report.name not in reported_names
            )
        return reports

    def build_local_queue_reports(self, local_queues: Sequence[LocalQueue]) -> list[LocalQueueReport]:
        """Report on `local_queues`, which must be a subset of `self.local_queues`."""
        namespace_names = {queue.namespace for queue in local_queues}
        namespaces = decode_records(get_live_objects().filter(kind="Namespace", name__in=namespace_names))
        mirrored_namespaces = {namespace.name for namespace in namespaces}
        tenants = [*namespace_names, *(namespace.uid for namespace in namespaces)]  # lets the query use an index
        job_counts = self._count_jobs("namespace", "local_queue", tenant__in=tenants)
        target_names = {queue.cluster_queue for queue in local_queues}
        cluster_queues = [state.queue for name, state in self.visible_queues.items() if name in target_names]
        store = diagnose_snapshot(Snapshot([*local_queues, *namespaces, *cluster_queues], 0)).store
        reports = []
        for queue in local_queues:
            # Other causes belong to the ClusterQueue, and this partial store lacks the objects to diagnose them.
            is_confirmed = {
                "local-queue-stopped": True,
                "namespace-not-allowed": queue.namespace in mirrored_namespaces,
                "cluster-queue-missing": build_record_ref(queue) in self._finding_messages,
            }
            resolution = resolve_queue(store, queue.namespace, queue.name)
            local_causes = [cause for cause in (resolution.causes if resolution else ()) if cause.code in is_confirmed]
            state = self.visible_queues.get(queue.cluster_queue)
            inherited_problems, is_uncertain = self._get_problems(state) if state else ((), True)
            problems = (
                *(self._merge_finding(queue, cause) for cause in local_causes if is_confirmed[cause.code]),
                *inherited_problems,
            )
            reports.append(
                LocalQueueReport(
                    namespace=queue.namespace,
                    name=queue.name,
                    cluster_queue=queue.cluster_queue,
                    health=_classify_health(problems, is_uncertain or bool(local_causes), self._is_kueue_down),
                    problems=problems,
                    jobs=job_counts[queue.namespace, queue.name],
                    has_all_jobs=self.has_all_jobs,
                    fair_share=self.local_queue_shares.get((queue.namespace, queue.name)),
                )
            )
        return reports


def find_cluster_queue(scope: Scope, name: str) -> QueueReader | None:
    """Return a reader limited to the ClusterQueue `name`, or None if that queue is absent or not visible."""
    reader = QueueReader(scope, [sanitize_text(name)])  # `name` comes from a URL
    return reader if name in reader.visible_queues else None


def get_kueue_down_since(scope: Scope) -> Timestamp | None:
    """Return Kueue's last Lease renewal if the Lease has expired. The result is the same for every `scope`."""
    return load_shared_state(()).cluster.kueue_down_since


def list_visible_local_queues(scope: Scope) -> list[LocalQueue]:
    return [queue for queue in load_catalog().local_queues if scope.can_see(queue.namespace)]


def list_reachable_queues(scope: Scope) -> set[str] | None:
    """Return the ClusterQueues that the LocalQueues in `scope` point to, or None if `scope` may see every queue."""
    return None if scope.is_cluster_wide else {queue.cluster_queue for queue in list_visible_local_queues(scope)}


def find_local_queue(scope: Scope, namespace: str, name: str) -> LocalQueue | None:
    queues = list_visible_local_queues(scope)
    return next((queue for queue in queues if (queue.namespace, queue.name) == (namespace, name)), None)
