"""Converts MultiKueue's kinds to records, and derives the MultiKueue fields of a Workload."""

import re

from kueueui.cluster.kinds import resolve_kind_name
from kueueui.cluster.normalize.metadata import RecordFields, find_active_condition
from kueueui.cluster.schema import multikueue as schema
from kueueui.cluster.schema.base import ObjectMeta
from kueueui.cluster.schema.kueue import WorkloadStatus
from kueueui.records.base import KUEUE_PREFIX
from kueueui.records.multikueue import MultiKueueCluster, MultiKueueConfig

_ASSIGNMENT_MESSAGE = re.compile(r'The workload (?:got reservation|was admitted) on "([-.a-z0-9]+)"')
# Kueue names a Workload after its job's kind and name, with a hash of five digits.
_WORKLOAD_NAME = re.compile(r"([a-z0-9]+)-(.+)-[0-9a-f]{5}")


def normalize_cluster(cluster: schema.MultiKueueCluster, fields: RecordFields) -> MultiKueueCluster:
    source = cluster.spec.cluster_source.kube_config or cluster.spec.kube_config
    secret = source.location if source and source.location_type == "Secret" else ""
    return MultiKueueCluster(**fields, active=find_active_condition(cluster.status), kubeconfig_secret=secret)


def normalize_config(config: schema.MultiKueueConfig, fields: RecordFields) -> MultiKueueConfig:
    return MultiKueueConfig(**fields, clusters=config.spec.clusters)


def find_assigned_cluster(status: WorkloadStatus) -> str:
    """Return the worker that has taken the Workload. Before Kueue 0.13, only the check's message names it."""
    matches = (_ASSIGNMENT_MESSAGE.fullmatch(check.message) for check in status.admission_checks)
    return status.cluster_name or next((match[1] for match in matches if match), "")


def infer_expected_job(metadata: ObjectMeta) -> tuple[str, str] | None:
    """Return the kind and name of the job that the manager creates once the worker admits this ownerless Workload."""
    if metadata.owner_references or KUEUE_PREFIX + "is-group-workload" in metadata.annotations:
        return None
    match = _WORKLOAD_NAME.fullmatch(metadata.name)
    kind = resolve_kind_name(match[1]) if match else None
    return (kind.name, match[2]) if match and kind and kind.is_job and kind.name.lower() == match[1] else None
