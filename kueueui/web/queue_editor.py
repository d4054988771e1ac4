"""The form that edits a copy of a ClusterQueue's quotas, limits, weight and policies."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
from django import forms

from kueueui.diagnosis.render.queue_manifest import Manifest, build_queue_manifest, format_weight
from kueueui.records.queues import ClusterQueue

_QUANTITY_PATTERN = r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$"
# By path within `spec`: the values, and whether the field matters only in a cohort.
_POLICY_CHOICES = {
    "queueingStrategy": (("BestEffortFIFO", "StrictFIFO"), False),
    "preemption.withinClusterQueue": (("Never", "LowerPriority", "LowerOrNewerEqualPriority"), False),
    "preemption.reclaimWithinCohort": (("Never", "LowerPriority", "Any"), True),
    "preemption.borrowWithinCohort.policy": (("Never", "LowerPriority"), True),
}
_THRESHOLD_PATH = "preemption.borrowWithinCohort.maxPriorityThreshold"
_WEIGHT_PATH = "fairSharing.weight"


class QuotaRow(NamedTuple):
    flavor: str
    resource: str
    fields: list[forms.BoundField]


def _build_quantity_field(label: str, initial: str | None, placeholder: str = "") -> forms.RegexField:
    """The field is optional if it has a `placeholder`, which says what a blank means."""
    attributes = {"aria-label": label, "placeholder": placeholder, "autocomplete": "off", "spellcheck": "false"}
    return forms.RegexField(
        _QUANTITY_PATTERN,
        max_length=30,
        strip=True,
        label=label,
        initial=initial,
        required=not placeholder,
        widget=forms.TextInput(attributes),
        error_messages={"invalid": "Give a quantity such as 8, 500m or 64Gi."},
    )


class QueueEditorForm(forms.Form):
    def __init__(self, queue: ClusterQueue, data: Mapping[str, Any] | None) -> None:
        super().__init__(data)
        self._manifest = build_queue_manifest(queue)
        self._quota_keys = ["nominalQuota", *(["borrowingLimit", "lendingLimit"] if queue.cohort else [])]
        for flavor, quota in self._iter_quotas():
            for key, placeholder in zip(self._quota_keys, ("", "no limit", "all"), strict=False):
                label = f"{key} of {quota['name']} in {flavor}"
                self.fields[f"{flavor}/{quota['name']}/{key}"] = _build_quantity_field(
                    label, quota.get(key), placeholder
                )
        quota_field_count = len(self.fields)
        for path, (values, needs_cohort) in _POLICY_CHOICES.items():
            if queue.cohort or not needs_cohort:
                parent, key = self._resolve_path(path)
                label = path.removeprefix("preemption.").removesuffix(".policy")
                choices = [(value, value) for value in values]
                self.fields[path] = forms.ChoiceField(choices=choices, label=label, initial=parent[key])
        if queue.cohort:
            self.fields[_THRESHOLD_PATH] = forms.IntegerField(
                min_value=-(2**31),
                max_value=2**31 - 1,
                required=False,
                label="maxPriorityThreshold",
                initial=queue.preemption.max_priority_threshold,
            )
            self.fields[_WEIGHT_PATH] = _build_quantity_field(_WEIGHT_PATH, format_weight(queue.fair_weight))
        self._policy_paths = list(self.fields)[quota_field_count:]

    def _iter_quotas(self) -> Iterator[tuple[str, Manifest]]:
        for group in self._manifest["spec"]["resourceGroups"]:
            for flavor in group["flavors"]:
                yield from ((flavor["name"], quota) for quota in flavor["resources"])

    def _resolve_path(self, path: str) -> tuple[Manifest, str]:
        """Return the object that has the field at `path` within `spec`, and the field's name."""
        parent, (*parent_keys, key) = self._manifest["spec"], path.split(".")
        for parent_key in parent_keys:
            parent = parent.setdefault(parent_key, {})
        return parent, key

    def list_quota_rows(self) -> list[QuotaRow]:
        return [
            QuotaRow(flavor, quota["name"], [self[f"{flavor}/{quota['name']}/{key}"] for key in self._quota_keys])
            for flavor, quota in self._iter_quotas()
        ]

    def list_policy_fields(self) -> list[forms.BoundField]:
        return [self[path] for path in self._policy_paths]

    def build_yaml(self) -> str:
        """Return the whole ClusterQueue with the submitted values. The form must be valid."""
        targets = {path: self._resolve_path(path) for path in self._policy_paths if path in self.changed_data}
        for flavor, quota in self._iter_quotas():
            targets |= {f"{flavor}/{quota['name']}/{key}": (quota, key) for key in self._quota_keys}
        for name, (parent, key) in targets.items():
            if (value := self.cleaned_data[name]) in ("", None):
                parent.pop(key, None)
            else:
                parent[key] = value
        return msgspec.yaml.encode(self._manifest).decode()
