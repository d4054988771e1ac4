"""The patches that reactivate a Workload, shared by the remedy's commands and the console's action."""

import re
from typing import Any

from kueueui.records.base import find_condition
from kueueui.records.jobs import Workload

# A merge patch or a JSON Patch, and whether it targets the status subresource.
type Patch = tuple[dict[str, Any] | list[dict[str, Any]], bool]

# The group captures Kueue's underlying reason, which is empty for a manual deactivation.
_DEACTIVATION_REASON_PATTERN = re.compile("(?:Deactivated(?:DueTo)?|InactiveWorkload)(.*)")


def get_deactivation_reason(workload: Workload) -> tuple[str, str]:
    """Return the reason and message with which Kueue deactivated `workload`. The reason is empty if a user did."""
    deactivation_target = find_condition(workload.conditions, "DeactivationTarget")
    if deactivation_target and deactivation_target.status:
        return deactivation_target.reason, deactivation_target.message
    requeued = find_condition(workload.conditions, "Requeued")
    evicted = find_condition(workload.conditions, "Evicted")
    for condition, expected_status in ((requeued, False), (evicted, True)):
        if not condition or condition.status is not expected_status:
            continue
        if match := _DEACTIVATION_REASON_PATTERN.fullmatch(condition.reason):
            # Evicted stays set after a reactivation, so its reason does not apply to a later manual deactivation.
            if requeued and requeued.status and requeued.transitioned_at >= condition.transitioned_at:
                break
            return match[1], condition.message
    return "", ""


def build_reactivation_patches(workload: Workload, transition_time: str = "") -> list[Patch]:
    """Return the patches that are still needed to reactivate `workload`, in the order in which to apply them.

    `transition_time`, in RFC 3339 format, is written to the Requeued condition if given.
    """
    spec_patches: list[Patch] = [] if workload.active else [({"spec": {"active": True}}, False)]
    reason, _ = get_deactivation_reason(workload)
    if not reason:
        return spec_patches
    condition_types = [condition.type for condition in workload.conditions]

    def locate_condition(type_: str) -> tuple[str, dict[str, Any]]:
        """Return the condition's JSON Pointer, and a `test` operation that fails if its index has changed."""
        path = f"/status/conditions/{condition_types.index(type_)}"
        return path, {"op": "test", "path": f"{path}/type", "value": type_}

    # Kueue deactivates the Workload again unless the DeactivationTarget and the accumulated time are removed first.
    reset_operations: list[dict[str, Any]] = []
    if "DeactivationTarget" in condition_types:
        path, test_operation = locate_condition("DeactivationTarget")
        reset_operations += [test_operation, {"op": "remove", "path": path}]
        condition_types.remove("DeactivationTarget")
    if workload.past_execution_seconds:
        # v1beta1 misspells the field name.
        spelling = "Exexcution" if workload.api_version.endswith("v1beta1") else "Execution"
        reset_operations.append({"op": "remove", "path": f"/status/accumulatedPast{spelling}TimeSeconds"})
    patches: list[Patch] = [(reset_operations, True), *spec_patches] if reset_operations else spec_patches
    if (requeued := find_condition(workload.conditions, "Requeued")) and not requeued.status:
        path, test_operation = locate_condition("Requeued")
        fields = {"status": "True", "reason": "Reactivated", "message": "The workload was reactivated"}
        if transition_time:
            fields["lastTransitionTime"] = transition_time
        add_operations = [{"op": "add", "path": f"{path}/{key}", "value": value} for key, value in fields.items()]
        patches.append(([test_operation, *add_operations], True))
    return patches
