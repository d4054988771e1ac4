"""Reads a job's owner and sweep from the labels and annotations that the operator has configured."""

import os
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from kueueui.records.base import Attribution

MAX_VALUE_LENGTH = 100
# Argo Workflows writes "@" as ".at." in this label.
_ARGO_EMAIL_KEY = "workflows.argoproj.io/creator-email"
_DEFAULT_OWNER_KEYS = (
    *("kueueui/owner", "skypilot-user", "notebooks.kubeflow.org/creator"),
    *(_ARGO_EMAIL_KEY, "workflows.argoproj.io/creator-preferred-username", "workflows.argoproj.io/creator"),
    *("user", "owner"),
)
_DEFAULT_SWEEP_KEYS = ("kueueui/sweep", "sweep", "katib.kubeflow.org/experiment", "workflows.argoproj.io/workflow")


class AttributionKeys(NamedTuple):
    """Label or annotation keys, in order of precedence."""

    owner: tuple[str, ...]
    sweep: tuple[str, ...]
    combined: frozenset[str]


def _read_keys(variable: str, default: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, os.environ.get(variable, "").split(",")))) or default


@cache
def get_attribution_keys() -> AttributionKeys:
    owner_keys = _read_keys("KUEUEUI_OWNER_KEYS", _DEFAULT_OWNER_KEYS)
    sweep_keys = _read_keys("KUEUEUI_SWEEP_KEYS", _DEFAULT_SWEEP_KEYS)
    return AttributionKeys(owner_keys, sweep_keys, frozenset(owner_keys + sweep_keys))


def _is_valid_value(value: str) -> bool:
    """An annotation can hold any text. "," separates a filter's values."""
    return 0 < len(value) <= MAX_VALUE_LENGTH and value.isprintable() and "," not in value


def _find_value(keys: tuple[str, ...], labels: Mapping[str, str], annotations: Mapping[str, str]) -> str:
    for key in keys:
        # SkyPilot sets both, and only the annotation has the characters that a label forbids.
        for value in (annotations.get(key), labels.get(key)):
            if value and _is_valid_value(value := value.strip()):
                return value.replace(".at.", "@", 1) if key == _ARGO_EMAIL_KEY else value
    return ""


def read_attribution(labels: Mapping[str, str], annotations: Mapping[str, str]) -> Attribution | None:
    """Return None if neither `labels` nor `annotations` has a configured key."""
    keys = get_attribution_keys()
    if keys.combined.isdisjoint(labels) and keys.combined.isdisjoint(annotations):
        return None
    owner = _find_value(keys.owner, labels, annotations).lower()
    return Attribution(owner, _find_value(keys.sweep, labels, annotations))
