"""Reads Kueue's version and feature gates from its Deployment, and applies the settings that override them."""

import os
import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from kueueui.cluster.normalize.metadata import convert_time
from kueueui.cluster.schema.installation import Container, Deployment
from kueueui.cluster.schema.pods import Pod
from kueueui.records.base import Timestamp
from kueueui.records.cluster_config import INSTALLATION_KIND, KueueInstallation
from kueueui.scheduler.releases import OLDEST_RELEASE, format_release, parse_release

VERSION_SETTING = "KUEUEUI_KUEUE_VERSION"
GATES_SETTING = "KUEUEUI_KUEUE_FEATURE_GATES"
# Helm and Kustomize both set these labels on Kueue's Deployment.
DEPLOYMENT_LABELS = {"app.kubernetes.io/name": "kueue", "control-plane": "controller-manager"}
_VERSION_LABEL = "app.kubernetes.io/version"
_GATE_SETTING = re.compile(r"\s*([A-Za-z][A-Za-z0-9]*)\s*=\s*(true|t|1|false|f|0)\s*", re.IGNORECASE)
EMPTY_INSTALLATION = KueueInstallation(kind=INSTALLATION_KIND, name="kueue", uid=INSTALLATION_KIND)


class OverrideError(ValueError):
    """KUEUEUI_KUEUE_VERSION or KUEUEUI_KUEUE_FEATURE_GATES is invalid."""


def is_kueue_deployment(labels: Mapping[str, str]) -> bool:
    return DEPLOYMENT_LABELS.items() <= labels.items()


def build_installation(deployment: Deployment) -> KueueInstallation:
    """The image tag takes precedence over Helm's label, which `kubectl set image` does not update."""
    containers = deployment.spec.template.spec.containers or (Container(),)
    manager = next((container for container in containers if container.name == "manager"), containers[0])
    installation = replace(EMPTY_INSTALLATION, gates=_parse_gates(",".join(_iter_gate_arguments(manager))))
    tag = manager.image.partition("@")[0].rpartition(":")[2]
    label = deployment.metadata.labels.get(_VERSION_LABEL, "")
    if release := parse_release(tag):
        return replace(installation, version=format_release(release), source="image")
    if release := parse_release(label):
        return replace(installation, version=format_release(release), source="label")
    return installation


def get_replica_start_time(pod: Pod) -> dict[str, Timestamp]:
    """Return the start time of the controller in `pod`, by the pod's name, if it is one of Kueue's and is running."""
    statuses = pod.status.container_statuses
    manager = next((status for status in statuses if status.name == "manager"), next(iter(statuses), None))
    started_at = convert_time(manager.state.running.started_at) if manager and manager.state.running else None
    return {pod.metadata.name: started_at} if started_at and is_kueue_deployment(pod.metadata.labels) else {}


def apply_override(installation: KueueInstallation | None) -> KueueInstallation | None:
    """Return `installation` with the settings in the environment applied. Raises OverrideError."""
    version, gates_text = (os.environ.get(name, "").strip() for name in (VERSION_SETTING, GATES_SETTING))
    if not (version or gates_text):
        return installation
    installation = installation or EMPTY_INSTALLATION
    if invalid := [setting for setting in gates_text.split(",") if setting and not _GATE_SETTING.fullmatch(setting)]:
        raise OverrideError(f'Kueue\'s feature gates ({GATES_SETTING}) must be Name=true|false, not "{invalid[0]}".')
    installation = replace(installation, gates=installation.gates | _parse_gates(gates_text))
    if not version:
        return installation
    release = parse_release(version)
    if release is None or release < OLDEST_RELEASE:
        oldest = format_release(OLDEST_RELEASE)
        raise OverrideError(f'Kueue\'s version ({VERSION_SETTING}) must be {oldest} or later, not "{version}".')
    return replace(installation, version=format_release(release), source="setting")


def _iter_gate_arguments(container: Container) -> Iterator[str]:
    """Go's flag package accepts one or two hyphens, and the value after "=" or as the next argument."""
    arguments = iter((*container.command, *container.args))
    for argument in arguments:
        flag, separator, value = argument.partition("=")
        if flag in ("--feature-gates", "-feature-gates"):
            yield value if separator else next(arguments, "")


def _parse_gates(text: str) -> dict[str, bool]:
    matches = filter(None, map(_GATE_SETTING.fullmatch, text.split(",")))
    return {match[1]: match[2].lower() in ("true", "t", "1") for match in matches}
