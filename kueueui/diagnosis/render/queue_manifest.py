"""Converts a ClusterQueue record back to a manifest, in the API version that it was read in."""

from typing import Any

from kueueui.formatting import format_quantity
from kueueui.records.base import KUEUE_PREFIX, Selector
from kueueui.records.queues import ClusterQueue, Quota

type Manifest = dict[str, Any]


def build_queue_manifest(queue: ClusterQueue) -> Manifest:
    """Return the manifest with every field of the record. Records have no labels or annotations."""
    api_version = queue.api_version or KUEUE_PREFIX + "v1beta2"
    is_v1beta1, policy = api_version.endswith("/v1beta1"), queue.preemption
    fungibility = {
        "whenCanBorrow": "TryNextFlavor" if queue.avoids_borrowing else None,
        "whenCanPreempt": ("Preempt" if is_v1beta1 else "MayStopSearch") if queue.prefers_preempting else None,
        "preference": queue.flavor_preference or None,
    }
    check_rules = [_omit_nulls({"name": rule.name, "onFlavors": list(rule.flavors) or None}) for rule in queue.checks]
    spec = {
        "cohort" if is_v1beta1 else "cohortName": queue.cohort or None,
        "namespaceSelector": None if queue.namespace_selector is None else _build_selector(queue.namespace_selector),
        "queueingStrategy": "StrictFIFO" if queue.strict_fifo else "BestEffortFIFO",
        "stopPolicy": None if queue.stop_policy == "None" else queue.stop_policy,
        "admissionChecksStrategy": {"admissionChecks": check_rules} if check_rules else None,
        "admissionScope": {"admissionMode": "UsageBasedAdmissionFairSharing"} if queue.usage_based_order else None,
        "flavorFungibility": _omit_nulls(fungibility) or None,
        "fairSharing": None if queue.fair_weight == 1 else {"weight": format_weight(queue.fair_weight)},
        "preemption": {
            "withinClusterQueue": policy.within_cluster_queue,
            "reclaimWithinCohort": policy.reclaim_within_cohort,
            "borrowWithinCohort": _omit_nulls(
                {"policy": policy.borrow_within_cohort, "maxPriorityThreshold": policy.max_priority_threshold}
            ),
        },
        "resourceGroups": [
            {
                "coveredResources": list(group.resources),
                "flavors": [
                    {"name": flavor.flavor, "resources": list(map(_build_quota, flavor.quotas))}
                    for flavor in group.flavors
                ],
            }
            for group in queue.groups
        ],
    }
    return {
        "apiVersion": api_version,
        "kind": "ClusterQueue",
        "metadata": {"name": queue.name},
        "spec": _omit_nulls(spec),
    }


def format_weight(weight: float) -> str:
    return f"{weight:.9f}".rstrip("0").rstrip(".")


def _omit_nulls(fields: Manifest) -> Manifest:
    return {name: value for name, value in fields.items() if value is not None}


def _build_quota(quota: Quota) -> Manifest:
    amounts = {
        "nominalQuota": quota.nominal,
        "borrowingLimit": quota.borrowing_limit,
        "lendingLimit": quota.lending_limit,
    }
    quantities = {name: format_quantity(quota.resource, amount) for name, amount in _omit_nulls(amounts).items()}
    return {"name": quota.resource, **quantities}


def _build_selector(selector: Selector) -> Manifest:
    labels: dict[str, str] = {}
    expressions = []
    for item in selector:
        if item.operator == "In" and len(item.values) == 1 and item.key not in labels:
            labels[item.key] = item.values[0]
        else:
            expressions.append(
                _omit_nulls({"key": item.key, "operator": item.operator, "values": list(item.values) or None})
            )
    return _omit_nulls({"matchLabels": labels or None, "matchExpressions": expressions or None})
