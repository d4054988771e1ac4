"""The input of the diagnosis."""

from collections.abc import Sequence

import msgspec

from kueueui.records import cluster_config, devices, jobs, multikueue, pods, queues, storage, training
from kueueui.records.base import FrozenStruct, MalformedObject, Record, Timestamp
from kueueui.records.verdict import Outcome

type AnyRecord = (
    jobs.Job
    | jobs.Workload
    | jobs.Event
    | pods.Pod
    | pods.OtherPod
    | pods.Node
    | storage.PersistentVolumeClaim
    | storage.PersistentVolume
    | queues.ClusterQueue
    | queues.Cohort
    | queues.LocalQueue
    | queues.ResourceFlavor
    | queues.Topology
    | queues.AdmissionCheck
    | queues.ProvisioningRequestConfig
    | queues.PendingOrder
    | training.TrainingRuntime
    | cluster_config.PriorityClass
    | cluster_config.RuntimeClass
    | cluster_config.Namespace
    | cluster_config.LimitRange
    | cluster_config.ResourceQuota
    | cluster_config.KueueConfig
    | cluster_config.KueueInstallation
    | cluster_config.Lease
    | devices.DeviceClass
    | devices.ResourceClaimTemplate
    | devices.ResourceSlice
    | multikueue.MultiKueueCluster
    | multikueue.MultiKueueConfig
    | multikueue.RemoteWorkload
    | multikueue.WorkerObject
    | multikueue.WorkerStatus
    | MalformedObject
)

NOT_MIRRORED_OUTCOME = "NotMirrored"  # of a job whose namespace or kind is no longer read; it may still exist
UNKNOWN_OUTCOME = "Unknown"  # of a job that left the cluster while it was not watched
DELETED_OUTCOME = "Deleted"
_OUTCOMES: dict[str, Outcome] = {
    "Succeeded": "succeeded",
    **dict.fromkeys(("Failed", "FailedToStart", "OutOfSync"), "failed"),
    **dict.fromkeys((DELETED_OUTCOME, "OwnerNotFound"), "deleted"),
}


def classify_outcome(reason: str) -> Outcome | None:
    """Convert `JobDiagnosis.outcome` to the verdict's `outcome`."""
    return _OUTCOMES.get(reason, "unknown") if reason else None


class Coverage(FrozenStruct, frozen=True):
    """Which kinds the records lack. A kind that is not named here was read in full, or is not served at all."""

    # Kind -> why it was never read, as a clause: "the file holds none", "listing them is forbidden".
    unread: dict[str, str] = {}
    # Kind -> when its records were last known to be current, for a kind that has been failing since.
    stale: dict[str, Timestamp] = {}
    # The only namespaces whose objects were read; None for all.
    namespaces: tuple[str, ...] | None = None
    from_file: bool = False
    read_as_user: bool = False  # by the CLI, with its user's own rights
    # Although `namespaces` is limited, every Workload that shares quota with their LocalQueues was read.
    has_competing_workloads: bool = False
    lacks_events: bool = False  # the file has no Event, and does not say that they were listed


class Snapshot(msgspec.Struct, frozen=True):
    records: Sequence[Record]
    now: Timestamp
    coverage: Coverage = Coverage()
    # Jobs and Workloads that a watch stream saw deleted, as they last were. Only the estimates use them.
    deleted_records: Sequence[Record] = ()


class Changes(msgspec.Struct, frozen=True):
    """The difference between two snapshots. Removals apply first."""

    now: Timestamp
    coverage: Coverage = Coverage()
    changed: Sequence[Record] = ()
    removed: Sequence[str] = ()  # UIDs
    # When Kueue's Lease was last read; None for `now`.
    lease_checked_at: Timestamp | None = None
