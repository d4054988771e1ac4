"""Determines which Kueue release runs, and applies its feature gates to Kueue's configuration."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from kueueui.formatting import format_list
from kueueui.records.base import KUEUE_PREFIX
from kueueui.records.cluster_config import KueueConfig, KueueInstallation, KueueRelease
from kueueui.records.verdict import Note
from kueueui.scheduler.releases import (
    LAST_PATCH,
    LATEST_RELEASE,
    OLDEST_RELEASE,
    Feature,
    Features,
    Release,
    format_release,
    list_feature_sets,
    parse_release,
)

# The first minor release that serves each kind as v1beta1, for the kinds that were v1alpha1 in the oldest release.
_V1BETA1_SINCE = {"Cohort": 13, "Topology": 14}
_V1BETA1_REMOVED_IN = 20
# The values of feature gates that change admission in a way that the scheduler does not model. None is a default.
_UNMODELLED_GATES = {
    **dict.fromkeys(("PriorityBoost", "ConcurrentAdmission", "ElasticJobsViaWorkloadSlicesWithTAS"), True),
    **dict.fromkeys(("TASBalancedPlacement", "TASRespectNodeAffinityPreferred"), True),
    **dict.fromkeys(("LendingLimit", "HierarchicalCohorts"), False),
}


def detect_release(
    installation: KueueInstallation | None, config: KueueConfig | None, object_types: Collection[tuple[str, str]]
) -> KueueRelease:
    """`object_types` has the kind and apiVersion of the objects that were read, each in its newest served version."""
    gates = (config.gates if config else {}) | (installation.gates if installation else {})
    if installation and installation.version:
        return KueueRelease(installation.version, source=installation.source, gates=gates)
    oldest, newest = _narrow_releases(config, object_types)
    is_off_by_default = not Feature.TOPOLOGY_AWARE_SCHEDULING.is_default_in(oldest)
    if is_off_by_default and not installation and any(kind == "Topology" for kind, _ in object_types):
        gates = {Feature.TOPOLOGY_AWARE_SCHEDULING.value: True} | gates  # a Topology is useless without it
    return KueueRelease(format_release(newest), format_release(oldest), gates=gates)


def _narrow_releases(config: KueueConfig | None, object_types: Collection[tuple[str, str]]) -> tuple[Release, Release]:
    kueue_types = {(kind, name.removeprefix(KUEUE_PREFIX)) for kind, name in object_types if KUEUE_PREFIX in name}
    # Releases that serve v1beta2 also accept a v1beta1 configuration, so it only counts without other evidence.
    versions = {version for _, version in kueue_types} or {config.config_version if config else "v1beta2"}
    [first_v1beta2_release] = Feature.V1BETA2_API.first_releases
    if "v1beta2" in versions:
        return first_v1beta2_release, LATEST_RELEASE
    oldest, newest = OLDEST_RELEASE[0], first_v1beta2_release[0] - 1
    for kind, minor in _V1BETA1_SINCE.items():
        if (kind, "v1beta1") in kueue_types:
            oldest = max(oldest, minor)
        elif (kind, "v1alpha1") in kueue_types:
            newest = min(newest, minor - 1)
    return (oldest, 0), (max(oldest, newest), LAST_PATCH)


def list_served_versions(kind: str, release: Release) -> list[str]:
    """Return the versions in which `release` serves Kueue's `kind`, oldest first."""
    minor = release[0]
    if minor < _V1BETA1_SINCE.get(kind, 0):
        return ["v1alpha1"]
    return ["v1beta1"] * (minor < _V1BETA1_REMOVED_IN) + ["v1beta2"] * Feature.V1BETA2_API.is_default_in(release)


class ReleaseRules(NamedTuple):
    release: KueueRelease
    possible_features: tuple[Features, ...]  # of each release that may be running; the first is assumed
    uncertain_features: Features  # those that are on in only some of them
    gate_note: Note | None  # for every pending job

    def is_certainly_on(self, feature: Feature) -> bool:
        return all(feature in features for features in self.possible_features)


def build_release_rules(release: KueueRelease) -> ReleaseRules:
    newest = parse_release(release.version) or LATEST_RELEASE
    feature_sets = list_feature_sets(parse_release(release.oldest_version) or newest, newest, release.gates)
    uncertain_features = frozenset.union(*feature_sets) - frozenset.intersection(*feature_sets)
    return ReleaseRules(release, feature_sets, uncertain_features, _build_unmodelled_gate_note(release.gates))


def _build_unmodelled_gate_note(gates: Mapping[str, bool]) -> Note | None:
    settings = [f"{name}={str(is_on).lower()}" for name, is_on in sorted(gates.items() & _UNMODELLED_GATES.items())]
    if not settings:
        return None
    message = f"This answer ignores {format_list(settings)} in Kueue's feature gates, so Kueue may decide otherwise."
    return Note("gate-not-modelled", message)


def build_assumed_release_note(release: KueueRelease) -> Note:
    return Note(
        "kueue-release-unknown",
        f"Kueue's release could not be determined, and this answer depends on it. It assumes {release.version}, but "
        f"the cluster may run any release from {release.oldest_version}. Set KUEUEUI_KUEUE_VERSION or --kueue-version.",
    )


def apply_features(config: KueueConfig, features: Features) -> KueueConfig:
    """Return `config` without the options that a release with `features` ignores."""
    pods_ready = config.pods_ready
    is_unset = pods_ready and pods_ready.is_default and Feature.WAIT_FOR_PODS_READY_BY_DEFAULT not in features
    return replace(
        config,
        pods_ready=None if is_unset or Feature.DISABLE_WAIT_FOR_PODS_READY in features else pods_ready,
        ignore_undeclared=config.ignore_undeclared and Feature.QUOTA_CHECK_STRATEGY in features,
        admission_fair_sharing=config.admission_fair_sharing if Feature.ADMISSION_FAIR_SHARING in features else None,
    )
