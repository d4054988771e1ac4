"""MultiKueue's configuration on a manager cluster, and what the dashboard reads from each worker cluster."""

from kueueui.records.base import KUEUE_PREFIX, Condition, FrozenStruct, MilliQuantity, Record, Timestamp
from kueueui.records.queues import ReportedUsage
from kueueui.records.verdict import Cause, ResponseStruct, StartEstimate

MULTIKUEUE_CONTROLLER = KUEUE_PREFIX + "multikueue"
# Marks the Workloads, jobs and pods that a manager has copied to a worker. Its value identifies the manager.
ORIGIN_LABEL = KUEUE_PREFIX + "multikueue-origin"
ALL_AT_ONCE_DISPATCHER = KUEUE_PREFIX + "multikueue-dispatcher-all-at-once"
INCREMENTAL_DISPATCHER = KUEUE_PREFIX + "multikueue-dispatcher-incremental"


class MultiKueueSettings(FrozenStruct, frozen=True):
    """The `multiKueue` section of Kueue's configuration."""

    origin: str = "multikueue"
    worker_lost_seconds: float = 900
    dispatcher: str = ALL_AT_ONCE_DISPATCHER
    external_kinds: tuple[str, ...] = ()  # the kinds of `externalFrameworks`


class MultiKueueCluster(Record, frozen=True, kw_only=True):
    active: Condition | None = None
    kubeconfig_secret: str = ""  # its name only; empty if the credentials come from a file or a ClusterProfile


class MultiKueueConfig(Record, frozen=True, kw_only=True):
    clusters: tuple[str, ...] = ()


# The remaining records are not Kubernetes objects. `diagnosis.multikueue.export` derives them from a worker's objects.


class RemoteWorkload(Record, frozen=True, kw_only=True):
    """The diagnosis of a Workload's copy on one worker. `name` is "cluster/workload".

    It has no position and no available quota, which change with every admission on the worker.
    """

    origin: str
    cluster_queue: str = ""
    causes: tuple[Cause, ...] = ()  # they name no other job
    has_ended: bool = False
    preempted_at: Timestamp | None = None


class WorkerObject(Record, frozen=True, kw_only=True):
    """A queue, class or other configuration object of a worker. `namespace` is the one whose jobs it can affect."""

    cluster: str
    encoded_record: str  # as JSON


class QueuePriorities(FrozenStruct, frozen=True):
    """The priorities in a worker's ClusterQueue that decide whether a new job can preempt, or pass the head."""

    min_admitted: int | None = None
    head: int | None = None


class WorkerStatus(Record, frozen=True, kw_only=True):
    """The freshness and coverage of the records of the worker `name`, and its frequently changing totals."""

    read_at: Timestamp | None = None  # when the records were last known to be current; None if they never were
    grace_ends_at: Timestamp | None = None  # after a restart, the records count as current until then
    is_static: bool = False  # read once, by a command or from a file, so `read_at` does not expire
    from_file: bool = False
    problem: str = ""  # why reading fails
    unread: tuple[tuple[str, str], ...] = ()  # as in Coverage
    namespaces: tuple[str, ...] | None = None  # as in Coverage
    release: str = ""
    lease_renewed_at: Timestamp | None = None
    kueue_down_since: Timestamp | None = None
    usage: tuple[tuple[str, ReportedUsage], ...] = ()  # by ClusterQueue
    priorities: tuple[tuple[str, QueuePriorities], ...] = ()  # likewise
    is_admission_blocked: bool = False  # by waitForPodsReady.blockAdmission
    unapplied_config_edited_at: Timestamp | None = None  # as in ObjectStore
    accelerators: tuple[tuple[str, MilliQuantity, MilliQuantity], ...] = ()  # resource, nominal quota and usage


WORKER_RECORD_KINDS = ("RemoteWorkload", "WorkerObject", "WorkerStatus")


class CopyEstimate(FrozenStruct, frozen=True):
    """When a worker is expected to admit a copy."""

    start_estimate: StartEstimate | None = None
    basis: str | None = None


class QuotaComparison(ResponseStruct, frozen=True):
    """One resource of a manager's ClusterQueue, against its workers. In cores, bytes or units."""

    cluster_queue: str
    resource: str
    manager: float  # the most that the queue can reserve
    workers: float  # the nominal quota of the workers' ClusterQueues that its jobs go to
