"""The Events that rules read. Each reports something that no object's status does."""

from kueueui.records.jobs import Event
from kueueui.records.pods import AUTOSCALER_REASONS

POD_CREATION_FAILURE_REASONS = frozenset(
    {"FailedCreate", "FailedCreatePod", "JobCreationFailed", "TrainJobResourcesCreationFailed"}
    | {"FailedToCreateHeadPod", "FailedToCreateWorkerPod", "FailedToCreateRayCluster"}
)
SPEC_REJECTION_REASONS = frozenset(
    {"ValidationError"}
    | {f"Invalid{kind}{part}" for kind in ("RayCluster", "RayJob", "RayService") for part in ("Spec", "Metadata")}
    | {f"{prefix}JobFailedValidation" for prefix in ("MPI", "PyTorch", "TF", "XGBoost", "Paddle", "JAX")}
)
MOUNT_FAILURE_REASONS = frozenset({"FailedMount", "FailedMapVolume", "FailedAttachVolume"})
SANDBOX_FAILURE_REASONS = frozenset({"FailedCreatePodSandBox", "NetworkNotReady", "FailedPrepareDynamicResources"})
EVICTION_REASON_PREFIX = "EvictedDueTo"
_KARPENTER_FAILURE_PREFIX = "Failed to schedule pod, "
_REASONS = POD_CREATION_FAILURE_REASONS | SPEC_REJECTION_REASONS | MOUNT_FAILURE_REASONS | SANDBOX_FAILURE_REASONS


def is_autoscaler_event(event: Event) -> bool:
    """Karpenter shares the reason FailedScheduling with kube-scheduler, and its reporter's name varies by provider."""
    return event.reason in AUTOSCALER_REASONS or event.message.startswith(_KARPENTER_FAILURE_PREFIX)


def is_read_by_rules(event: Event) -> bool:
    return (
        event.reason in _REASONS
        or event.reason.startswith(EVICTION_REASON_PREFIX)
        or event.involved_object.kind == "PersistentVolumeClaim"
        or is_autoscaler_event(event)
    )
