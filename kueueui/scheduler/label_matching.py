"""Kubernetes name validation, label selector matching and taint toleration."""

import re
from collections.abc import Collection, Iterable, Mapping

from kueueui.records.base import Requirement, Selector
from kueueui.records.pods import PodSpec, Taint, Toleration

_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = re.compile(rf"{_DNS_LABEL}(?:\.{_DNS_LABEL})*")
_LABEL_VALUE = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]*[A-Za-z0-9])?")


def is_object_name(name: str) -> bool:
    return len(name) <= 253 and bool(_SUBDOMAIN.fullmatch(name))


def is_dns_label(name: str) -> bool:
    return len(name) <= 63 and "." not in name and is_object_name(name)


def is_label_value(value: str) -> bool:
    return not value or (len(value) <= 63 and bool(_LABEL_VALUE.fullmatch(value)))


def is_label_key(key: str) -> bool:
    prefix, slash, name = key.rpartition("/")
    return bool(name) and is_label_value(name) and (not slash or is_object_name(prefix))


def is_requirement_met(requirement: Requirement, labels: Mapping[str, str]) -> bool:
    value = labels.get(requirement.key)
    match requirement.operator:
        case "In":
            return value in requirement.values
        case "NotIn":
            return value not in requirement.values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" if requirement.values:
            return _compare_integers(requirement.operator, value or "", requirement.values[0])
    return False


def _compare_integers(operator: str, left: str, right: str) -> bool:
    try:
        return int(left) > int(right) if operator == "Gt" else int(left) < int(right)
    except ValueError:
        return False


def find_unmet_requirements(selector: Selector, labels: Mapping[str, str]) -> Selector:
    return tuple(requirement for requirement in selector if not is_requirement_met(requirement, labels))


def find_unmet_node_requirements(
    spec: PodSpec, labels: Mapping[str, str], keys: Collection[str] | None = None
) -> Selector:
    """Return the requirements of the pod's nodeSelector and required node affinity that `labels` do not meet.

    Affinity terms are alternatives, so only the term with the fewest unmet requirements is reported.
    If `keys` is given, requirements on other label keys are ignored.
    """
    node_selector = tuple(Requirement(key, "In", (value,)) for key, value in spec.node_selector)
    unmet_in_selector, *unmet_by_term = (
        find_unmet_requirements(
            tuple(requirement for requirement in term if keys is None or requirement.key in keys), labels
        )
        for term in (node_selector, *spec.node_affinity)
    )
    return unmet_in_selector + min(unmet_by_term, key=len, default=())


def _is_tolerated_by(taint: Taint, toleration: Toleration) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    if toleration.operator in ("Gt", "Lt"):
        return _compare_integers(toleration.operator, taint.value, toleration.value)
    return toleration.operator == "Exists" or toleration.value == taint.value


def get_toleration_seconds(taints: Iterable[Taint], tolerations: Collection[Toleration]) -> int | None:
    """Return how long a pod may stay on a node with the NoExecute `taints`, or None if there is no limit.

    As in Kubernetes' taint eviction controller, only the first toleration that matches each taint counts.
    """
    matches = (next((item for item in tolerations if _is_tolerated_by(taint, item)), None) for taint in taints)
    limits = (toleration.seconds if toleration else 0 for toleration in matches)
    return min((max(0, limit) for limit in limits if limit is not None), default=None)


def find_untolerated_taints(taints: Iterable[Taint], tolerations: Collection[Toleration]) -> tuple[Taint, ...]:
    return tuple(
        taint
        for taint in taints
        if taint.effect in ("NoSchedule", "NoExecute")
        and not any(_is_tolerated_by(taint, toleration) for toleration in tolerations)
    )
