"""The part of a verdict that all jobs of a queue, a cohort tree or the cluster share."""

from collections.abc import Iterable
from typing import Literal

from kueueui.records.base import FlavorResource, FlavorResourceQuantities, FrozenStruct, MilliQuantity, Timestamp
from kueueui.records.cluster_config import AdmissionFairSharing, KueueRelease, PodsReadyPolicy, PriorityClass
from kueueui.records.job_diagnosis import ResourceGroupRequest
from kueueui.records.multikueue import QuotaComparison
from kueueui.records.queues import ClusterQueue, Cohort, ConsumedUsage, LocalQueue
from kueueui.records.verdict import Cause, Finding, Ref


class JobSummary(FrozenStruct, frozen=True):
    """Another job that a verdict may mention, if the reader may see its namespace."""

    job: Ref
    cluster_queue: str
    workload: str = ""
    usage: FlavorResourceQuantities = ()  # reserved quota; for a pending job, its requests in its first flavors
    priority: int = 0
    long_running: bool = False
    orphan: bool = False
    blocking_code: str = ""  # the code of its first blocking cause
    deployment: str = ""  # of an admitted pod: the Deployment that would replace it if it were deactivated
    owner: str = ""

    @property
    def is_indefinite(self) -> bool:
        """Whether the job may never release its quota."""
        return self.long_running or self.orphan or bool(self.blocking_code)


class Holders(FrozenStruct, frozen=True):
    """The jobs that hold quota of one flavor resource."""

    flavor_resource: FlavorResource
    largest: tuple[tuple[MilliQuantity, JobSummary], ...] = ()  # the largest few, with what each holds
    count: int = 0
    by_priority: tuple[tuple[int, MilliQuantity], ...] = ()  # lowest first


class QuotaState(FrozenStruct, frozen=True):
    flavor_resource: FlavorResource
    nominal: MilliQuantity
    maximum: MilliQuantity
    used: MilliQuantity = 0
    borrowing_limit: MilliQuantity | None = None
    lending_limit: MilliQuantity | None = None


type PreemptionObstacle = Literal[
    "",
    "above-nominal",
    "would-borrow",
    "flavor-taken",
    "inactive-borrower",
    "fair-share",
    "no-placement",
    "too-few-candidates",
    "no-candidates",
]


class PreemptionForecast(FrozenStruct, frozen=True):
    """Whom Kueue will preempt for a pending job, or else why it will preempt no one."""

    targets: tuple[JobSummary, ...] = ()
    obstacle: PreemptionObstacle = ""
    flavor_resource: FlavorResource | None = None  # the quota that the candidates were sought for
    candidate_quantity: MilliQuantity = 0  # how much of it they hold
    shares: tuple[int, int] | None = None  # the job's queue with the job, and the queue that it competes with
    pod_set: str = ""  # the one whose flavor an earlier pod set takes


class TopologyObstruction(FrozenStruct, frozen=True):
    """What occupies the nodes that the pending jobs with one request need."""

    groups: tuple[ResourceGroupRequest, ...] = ()  # of that WorkloadRequest
    level: str = ""  # for a required topology: its level, and the domain that is closest to holding the pods
    domain: str = ""
    holders: tuple[JobSummary, ...] = ()  # the first few of `holder_count` jobs; those that may never end come first
    holder_count: int = 0
    has_unplaced_pods: bool = False  # pods without a topology assignment prevent a fit by themselves


class LocalQueueUsage(FrozenStruct, frozen=True):
    """The standing of one LocalQueue in a ClusterQueue with usage-based admission."""

    namespace: str
    name: str
    weight: float = 1
    # The sum of `consumed` by the resource weights, and of the entry penalties since. Lowest `usage / weight` is first.
    usage: float = 0
    consumed: ConsumedUsage | None = None


class QueueState(FrozenStruct, frozen=True):
    """The state of one ClusterQueue, which changes only with the queue and its own jobs."""

    queue: ClusterQueue
    cohort_tree: str
    quotas: tuple[QuotaState, ...] = ()
    faults: tuple[Cause, ...] = ()  # why the ClusterQueue is inactive
    holders: tuple[Holders, ...] = ()
    head: JobSummary | None = None  # in a StrictFIFO queue, the first job that does not fit
    blocked_head: JobSummary | None = None  # in a StrictFIFO queue, the first job that can never fit
    victims: dict[str, tuple[JobSummary, ...]] = {}  # by the UID of this queue's Workload that preempts them
    preemptions: dict[str, PreemptionForecast] = {}  # by job key, for the first jobs that do not fit
    ordered: bool = True  # the order of the pending jobs is known
    topology_obstructions: tuple[TopologyObstruction, ...] = ()  # for the first jobs that wait for nodes
    local_queue_usages: tuple[LocalQueueUsage, ...] = ()  # with usage-based admission, if Kueue has reported any
    # The waiting heads of other StrictFIFO queues, for which Kueue keeps quota that this queue's head would borrow.
    reserving_heads: tuple[JobSummary, ...] = ()


class CohortState(FrozenStruct, frozen=True):
    """The state of a cohort tree, or of a ClusterQueue without a cohort."""

    name: str  # "Cohort/root" or "ClusterQueue/name"
    cohorts: tuple[Cohort, ...] = ()
    available: dict[str, tuple[MilliQuantity, ...]] = {}  # by ClusterQueue, in the order of its `quotas`
    holders: tuple[Holders, ...] = ()  # in all its queues
    borrowers: tuple[Holders, ...] = ()  # in the queues that use more than their nominal quota
    deficits: dict[str, FlavorResourceQuantities] = {}  # by ClusterQueue: the usage above what its quota allows


class ClusterState(FrozenStruct, frozen=True):
    unready: tuple[JobSummary, ...] = ()  # the jobs for which blockAdmission holds every queue
    fair_sharing: bool = False
    kueue_down_since: Timestamp | None = None
    has_unapplied_config: bool = False  # Kueue's scheduler may run with other settings than those below
    # The scheduler's configuration, for the estimates, which read only stored state.
    fair_sharing_strategies: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    admission_fair_sharing: AdmissionFairSharing | None = None
    pods_ready: PodsReadyPolicy | None = None


class SharedState(FrozenStruct, frozen=True):
    cluster: ClusterState = ClusterState()
    queues: dict[str, QueueState] = {}
    cohort_trees: dict[str, CohortState] = {}

    def filter_inactive_queues(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset([name for name in names if self.queues[name].faults])

    def get_available(self, queue: str) -> dict[FlavorResource, MilliQuantity]:
        state = self.queues[queue]
        cohort_state = self.cohort_trees.get(state.cohort_tree)
        amounts = cohort_state.available.get(queue, ()) if cohort_state else ()
        return {quota.flavor_resource: amount for quota, amount in zip(state.quotas, amounts, strict=False)}


class StalledJobs(FrozenStruct, frozen=True):
    """The jobs of one namespace and ClusterQueue that fit by this product's arithmetic, and that are not admitted."""

    cluster_queue: str
    code: str  # of Kueue's cause, or "unknown"
    is_refused: bool  # by Kueue; otherwise Kueue has said nothing
    count: int
    example: Ref


class Catalog(FrozenStruct, frozen=True):
    """The cluster's configuration objects and findings, for the pages that list them."""

    classes: tuple[PriorityClass, ...] = ()
    local_queues: tuple[LocalQueue, ...] = ()
    findings: tuple[Finding, ...] = ()
    release: KueueRelease | None = None
    stalled_jobs: tuple[StalledJobs, ...] = ()
    worker_quotas: tuple[QuotaComparison, ...] = ()

    @property
    def disagreements(self) -> list[StalledJobs]:
        return [jobs for jobs in self.stalled_jobs if jobs.is_refused]
