"""Finds the manifests of Kueue's kinds whose apiVersion the cluster's release does not serve."""

from collections.abc import Iterable
from typing import NamedTuple

from kueueui.diagnosis.state.object_store import ObjectStore
from kueueui.diagnosis.state.release import list_served_versions
from kueueui.formatting import format_list
from kueueui.records.base import KUEUE_PREFIX, Record
from kueueui.records.check_result import RejectedObject
from kueueui.records.queues import ClusterQueue
from kueueui.scheduler.releases import LATEST_RELEASE, parse_release


class VersionCheck(NamedTuple):
    accepted: list[Record]
    rejected: list[RejectedObject]
    not_checked: list[str]


def check_api_versions(store: ObjectStore, manifests: Iterable[Record]) -> VersionCheck:
    release = store.release_rules.release
    newest = parse_release(release.version) or LATEST_RELEASE
    oldest = parse_release(release.oldest_version) or newest
    result = VersionCheck([], [], [])
    for manifest in manifests:
        if not manifest.api_version.startswith(KUEUE_PREFIX) or manifest.terminating:
            result.accepted.append(manifest)
            continue
        kind, version = manifest.kind, manifest.api_version.removeprefix(KUEUE_PREFIX)
        served = dict.fromkeys([*list_served_versions(kind, oldest), *list_served_versions(kind, newest)])
        if version in served or _is_in_use(store, manifest):
            result.accepted.append(manifest)
        elif release.oldest_version and version in list_served_versions(kind, LATEST_RELEASE):
            # The release is inferred from the objects' versions, and a dump may have been taken in an older version.
            result.accepted.append(manifest)
            entry = f"whether the cluster serves {manifest.api_version}, since its objects are in an older version"
            if entry not in result.not_checked:
                result.not_checked.append(entry)
        else:
            alternatives = format_list((KUEUE_PREFIX + name for name in served), conjunction="or")
            message = f"apiVersion is not served by this cluster's Kueue; use {alternatives}"
            result.rejected.append(RejectedObject(kind, manifest.namespace or None, manifest.name, "", 0, message))
    return result


def _is_in_use(store: ObjectStore, manifest: Record) -> bool:
    """An existing object outranks a release that was set by an option. Every kind gained v1beta2 in one release."""
    if manifest.api_version.endswith("/v1beta2"):
        return any(queue.api_version == manifest.api_version for queue in store.list_objects(ClusterQueue))
    return any(item.api_version == manifest.api_version for item in store.list_objects(Record, kind=manifest.kind))
