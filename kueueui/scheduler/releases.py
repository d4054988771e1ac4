"""What differs between Kueue releases: one row for each feature gate or changed rule."""

import re
from collections.abc import Mapping
from enum import StrEnum
from functools import cache
from typing import Self

type Release = tuple[int, int]  # the minor and patch numbers of 0.minor.patch

OLDEST_RELEASE: Release = (10, 0)
LATEST_RELEASE: Release = (19, 2)  # the newest that the differential tests were recorded on
_VERSION = re.compile(r"v?0\.(\d{1,3})(?:\.(\d{1,3}))?(?:[-+_].*)?")
LAST_PATCH = 999


def parse_release(version: str) -> Release | None:
    """Parse "v0.17.8" or "0.17.8-rc.1". "0.17" means its last patch. Return None for any other text."""
    match = _VERSION.fullmatch(version)
    return (int(match[1]), int(match[2] or LAST_PATCH)) if match else None


def format_release(release: Release) -> str:
    minor, patch = release
    return f"0.{minor}" if patch == LAST_PATCH else f"0.{minor}.{patch}"


class Feature(StrEnum):
    """A feature gate under Kueue's name, or a rule that changed without a gate under a lower-case name.

    Each row has the name, and the first patch of each minor release in which it is on by default. The last of those
    also covers every later minor release. A row without releases is a gate that is off by default.
    """

    first_releases: tuple[Release, ...]

    def __new__(cls, name: str, *versions: str) -> Self:
        feature = str.__new__(cls, name)
        feature._value_ = name
        feature.first_releases = tuple(filter(None, map(parse_release, versions)))
        return feature

    # From a job to its Workload
    ADMISSION_GATED_BY = "AdmissionGatedBy", "0.19.0"
    ELASTIC_JOBS = "ElasticJobsViaWorkloadSlices", "0.18.0"
    LOCAL_QUEUE_DEFAULTING = "LocalQueueDefaulting", "0.12.0"
    NAMESPACE_SELECTOR_ALWAYS_RESPECTED = "ManagedJobsNamespaceSelectorAlwaysRespected", "0.15.0"
    PRIORITY_CLASS_DEFAULTING = "WorkloadPriorityClassDefaulting", "0.20.0"
    QUEUE_NAME_BY_LABEL_ONLY = "queue-name-by-label-only", "0.15.0"
    IGNORE_POD_OPTIONS = "ignore-pod-options", "0.15.0"
    POD_INTEGRATION_IN_DEFAULT_CONFIG = "pod-integration-in-default-config", "0.16.0"
    TEN_POD_SETS = "ten-pod-sets", "0.18.0"
    EIGHTEEN_POD_SETS = "eighteen-pod-sets", "0.19.0"
    MUTABLE_SUSPENDED_PRIORITY_LABEL = "mutable-suspended-priority-label", "0.12.0"
    MUTABLE_RUNNING_PRIORITY_LABEL = "mutable-running-priority-label", "0.15.0"
    SKIP_PRIORITY_LABEL_AFTER_RESERVATION = "skip-priority-label-after-reservation", "0.18.5", "0.19.1"
    PRIORITY_CLASS_VALUE_PROPAGATION = "priority-class-value-propagation", "0.15.3"
    DEQUEUE_INCOMPLETE_POD_GROUPS = "dequeue-incomplete-pod-groups", "0.17.7", "0.18.3"
    RAY_REDIS_CLEANUP = "ray-redis-cleanup", "0.17.6", "0.18.2"
    RAY_SIDECAR_SUBMITTER = "ray-sidecar-submitter", "0.17.7", "0.18.3"
    RAY_AUTOSCALER_SIDECAR = "ray-autoscaler-sidecar", "0.19.0"

    # API and configuration
    V1BETA2_API = "v1beta2-api", "0.15.0"
    WAIT_FOR_PODS_READY_BY_DEFAULT = "wait-for-pods-ready-by-default", "0.19.0"
    RECOVERY_TIMEOUT_BY_DEFAULT = "recovery-timeout-by-default", "0.16.0"
    DISABLE_WAIT_FOR_PODS_READY = "DisableWaitForPodsReady"

    # MultiKueue
    MULTIKUEUE_BATCH_JOB_MANAGED_BY = "MultiKueueBatchJobWithManagedBy", "0.15.0"
    MULTIKUEUE_POD_AND_RAY_ADAPTERS = "multikueue-pod-and-ray-adapters", "0.11.0"
    MULTIKUEUE_EXCLUDES_PROVISIONING = "multikueue-excludes-provisioning", "0.16.0"

    # Requests
    POD_LEVEL_RESOURCES = "pod-level-resources", "0.11.0"
    IGNORE_UNCOVERED_ZERO_REQUESTS = "ignore-uncovered-zero-requests", "0.16.0"
    QUOTA_CHECK_STRATEGY = "QuotaCheckStrategy", "0.19.0"
    DRA = "KueueDRAIntegration", "0.18.0"
    DRA_EXTENDED_RESOURCES = "KueueDRAIntegrationExtendedResource", "0.19.0"
    DRA_EXTENDED_FROM_DEFAULTS = "dra-extended-from-defaults", "0.19.10"  # earlier, only from an explicit request
    DRA_REJECT_WHEN_DISABLED = "KueueDRARejectWorkloadsWhenDRADisabled", "0.18.0"
    DRA_PARTITIONABLE_DEVICES = "KueueDRAIntegrationPartitionableDevices", "0.19.0"
    DRA_CONSUMABLE_CAPACITY = "KueueDRAIntegrationConsumableCapacity"
    DRA_PRIORITIZED_LIST = "KueueDRAIntegrationPrioritizedList"
    DRA_SELECTORS = "dra-selectors", "0.18.0"
    DRA_CONSTRAINTS_AND_CONFIG = "dra-constraints-and-config", "0.18.2"
    DRA_ADMIN_ACCESS = "dra-admin-access", "0.20.0"

    # Flavor assignment
    FLAVOR_FUNGIBILITY = "FlavorFungibility", "0.5.0"
    PARTIAL_ADMISSION = "PartialAdmission", "0.5.0"
    POD_SET_GROUPS = "pod-set-groups", "0.13.0"
    PER_FLAVOR_LABEL_KEYS = "per-flavor-label-keys", "0.17.6", "0.18.2"
    ORACLE_FINDS_NO_CANDIDATES = "oracle-finds-no-candidates", "0.12.3"
    ORACLE_TRIES_WITHIN_QUEUE = "oracle-tries-within-queue", "0.19.9", "0.20.2"
    RANK_FLAVORS_BY_BORROWING = "rank-flavors-by-borrowing", "0.13.0"
    RANK_FLAVORS_BY_BORROWING_HEIGHT = "rank-flavors-by-borrowing-height", "0.13.5"
    RANK_NO_CANDIDATES_LAST = "rank-no-candidates-last", "0.18.5", "0.19.1"
    IMPLICIT_FLAVOR_PREFERENCE = "FlavorFungibilityImplicitPreferenceDefault"
    UNSWAPPED_FLAVOR_PREFERENCE = "unswapped-flavor-preference", "0.16.2"  # earlier, each value had the other's effect
    PRESERVE_SCAN_PROGRESS = "FlavorFungibilityPreserveScanProgress", "0.18.5", "0.19.1"

    # Topology-aware scheduling
    TOPOLOGY_AWARE_SCHEDULING = "TopologyAwareScheduling", "0.14.0"
    IMPLIED_TOPOLOGY = "implied-topology", "0.11.0"
    TAS_QUOTA_ONLY_FLAVORS = "tas-quota-only-flavors", "0.15.6", "0.16.3"
    TAS_FAILED_NODE_REPLACEMENT = "TASFailedNodeReplacement", "0.14.0"
    TAS_PREEMPTION = "tas-preemption", "0.11.0"
    TAS_BEST_FIT = "tas-best-fit", "0.11.0"  # earlier, the domain with the most free capacity
    TAS_HANDLE_OVERLAPPING_FLAVORS = "TASHandleOverlappingFlavors", "0.18.0"
    TAS_PROFILE_MIXED = "TASProfileMixed", "0.15.0"
    SLICE_CONSTRAINTS_ANNOTATION = "slice-constraints-annotation", "0.17.0"
    TAS_MULTI_LAYER = "TASMultiLayerTopology", "0.19.0"
    TAS_RECOMPUTE_WITHIN_CYCLE = "TASRecomputeAssignmentWithinSchedulingCycle", "0.17.6", "0.18.2"

    # Preemption
    HIERARCHICAL_RECLAIM = "hierarchical-reclaim", "0.12.0"
    TIMESTAMP_PREEMPTION_BUFFER = "SchedulerTimestampPreemptionBuffer"

    # Fair sharing
    ADMISSION_FAIR_SHARING = "AdmissionFairSharing", "0.15.0"
    HIERARCHICAL_FAIR_SHARING = "hierarchical-fair-sharing", "0.11.0"
    ZERO_WEIGHT_WITHIN_NOMINAL = "zero-weight-within-nominal", "0.11.4"  # earlier, weight 0 gave an infinite share
    NONZERO_BORROWER_SHARE = "nonzero-borrower-share", "0.12.8", "0.13.3"
    UNROUNDED_SHARES = "unrounded-shares", "0.13.5"
    FAIR_SHARING_PREEMPT_WITHIN_NOMINAL = "FairSharingPreemptWithinNominal", "0.15.6", "0.16.3"
    FAIR_SHARING_PRIORITIZE_NON_BORROWING = "FairSharingPrioritizeNonBorrowing", "0.15.5", "0.16.2"
    NON_BORROWING_PER_SUBTREE = "non-borrowing-per-subtree", "0.15.8", "0.16.5"
    FAIR_SHARING_REEVALUATE_CANDIDATES = "FairSharingReevaluatePreemptionCandidates", "0.21.0"
    FAIR_SHARING_VERIFY_TARGETS = "FairSharingVerifyFinalTargets", "0.19.8", "0.20.1"
    PRUNE_BY_CONTESTED_RESOURCES = "prune-by-contested-resources", "0.19.9", "0.20.2"
    WITHIN_NOMINAL_PER_SUBTREE = "within-nominal-per-subtree", "0.19.11", "0.20.4"

    # The scheduling cycle
    PRIORITY_SORTING_WITHIN_COHORT = "PrioritySortingWithinCohort", "0.6.0"
    PRIORITIZE_PREEMPTORS = "PrioritizePreemptorWorkloads"
    LEND_RECLAIMABLE_QUOTA = "lend-reclaimable-quota", "0.10.4", "0.11.2"
    SIMULATE_TARGET_REMOVAL = "simulate-target-removal", "0.11.0"  # earlier, a preemptor reserved its net usage
    CREDIT_TARGET_QUEUES = "credit-target-queues", "0.13.5"  # earlier, the preemptor's queue got the targets' usage
    BATCHED_REQUEUE = "batched-requeue", "0.15.5", "0.16.2"
    LONG_REQUEUE_INTERVAL = "SchedulerLongRequeueInterval"
    EQUIVALENCE_HASHING = "SchedulingEquivalenceHashing", "0.18.0"
    STICKY_PREEMPTOR = "sticky-preemptor", "0.13.6", "0.14.1"
    RECOMPUTE_ON_TARGET_OVERLAP = "RecomputeAssignmentUponPreemptionTargetsOverlap", "0.20.0"

    def is_default_in(self, release: Release) -> bool:
        return release >= max((first for first in self.first_releases if first[0] <= release[0]), default=(999, 0))


type Features = frozenset[Feature]

_FORMER_GATE_NAMES = {Feature.DRA: "DynamicResourceAllocation", Feature.DRA_EXTENDED_RESOURCES: "DRAExtendedResources"}


@cache
def _get_default_features(release: Release) -> Features:
    return frozenset(feature for feature in Feature if feature.is_default_in(release))


def get_features(release: Release = LATEST_RELEASE, gates: Mapping[str, bool] | None = None) -> Features:
    """Return the features that are on in `release`, with the overrides in `gates`."""
    defaults = _get_default_features(release)
    if not gates:
        return defaults
    return frozenset(
        feature
        for feature in Feature
        if gates.get(feature, gates.get(_FORMER_GATE_NAMES.get(feature, feature), feature in defaults))
    )


def get_kueue_api_version(features: Features) -> str:
    return f"kueue.x-k8s.io/{'v1beta2' if Feature.V1BETA2_API in features else 'v1beta1'}"


def list_feature_sets(oldest: Release, newest: Release, gates: Mapping[str, bool]) -> tuple[Features, ...]:
    """Return each distinct result of `get_features` for the releases from `oldest` to `newest`, newest first."""
    boundaries = {first for feature in Feature for first in feature.first_releases}
    boundaries |= {oldest, *((minor, 0) for minor in range(oldest[0], newest[0] + 1))}
    releases = sorted((release for release in boundaries if oldest <= release <= newest), reverse=True)
    return tuple(dict.fromkeys(get_features(release, gates) for release in (newest, *releases)))
