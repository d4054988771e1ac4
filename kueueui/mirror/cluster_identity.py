"""Binds a database to one cluster, so that timelines and the audit log never mix two clusters."""

from collections.abc import Collection

from kueueui.mirror.models import MirrorState


def describe_cluster_mismatch(mirror_state: MirrorState, cluster_uid: str, server: str) -> str:
    """Return an error message if `mirror_state` belongs to another cluster, or "" if it matches or is new.

    Clusters are compared by UID. If either UID is unknown (""), they are compared by `server` URL.
    """
    if mirror_state.cluster_uid and cluster_uid:
        is_same_cluster = mirror_state.cluster_uid == cluster_uid
    else:
        is_same_cluster = mirror_state.server in ("", server)
    if is_same_cluster:
        return ""
    return (
        f"The cluster at {server} differs from the cluster that this database mirrors, last reached at "
        f"{mirror_state.server}. Use a separate database for each cluster."
    )


def describe_namespace_mismatch(mirror_state: MirrorState, namespaces: Collection[str]) -> str:
    """Return an error message if `mirror_state` covers a namespace that is not in `namespaces`, or else ""."""
    mirrored = mirror_state.namespaces
    if mirror_state.heartbeat_at is None or (mirrored is not None and set(mirrored) <= set(namespaces)):
        return ""
    return (
        f"This database mirrors {', '.join(mirrored or ['all namespaces'])}, and --namespace would drop the jobs "
        "of the others. Unset DATABASE_URL to use a separate database, or set KUEUEUI_NAMESPACES to narrow this one."
    )
