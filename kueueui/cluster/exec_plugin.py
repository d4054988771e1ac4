"""Runs a kubeconfig's exec credential plugin with kubectl's terminal handling."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from kueueui.cluster.schema.base import ApiStruct, Time

# Long enough for a login in a browser. Without a timeout, a hung plugin would block every request indefinitely.
TIMEOUT_SECONDS = 300
_CLUSTER_FIELDS = ("server", "tls-server-name", "insecure-skip-tls-verify", "certificate-authority-data", "proxy-url")
_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class ExecPluginError(Exception):
    """The plugin returned no credential. The message never contains its standard output."""


class _Variable(ApiStruct, frozen=True):
    name: str
    value: str = ""


class ExecConfig(ApiStruct, frozen=True):
    command: str
    api_version: str
    args: tuple[str, ...] | None = None
    env: tuple[_Variable, ...] | None = None
    install_hint: str | None = None
    provide_cluster_info: bool | None = None
    interactive_mode: Literal["Never", "IfAvailable", "Always"] | None = None


class ExecStatus(ApiStruct, frozen=True):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: Time = None


class _ExecCredential(ApiStruct, frozen=True):
    api_version: str
    status: ExecStatus


def run_exec_plugin(config: ExecConfig, kubeconfig_directory: Path, cluster: Mapping[str, Any]) -> ExecStatus:
    """Return the plugin's credential. The plugin inherits standard error, so its prompts and errors are visible."""
    is_interactive = config.interactive_mode != "Never" and sys.stdin is not None and sys.stdin.isatty()
    prefix = f'the credential plugin "{config.command}"'
    if config.interactive_mode == "Always" and not is_interactive:
        raise ExecPluginError(f"{prefix} has interactiveMode: Always, but standard input is not a terminal")
    spec: dict[str, object] = {"interactive": is_interactive}
    if config.provide_cluster_info:
        spec["cluster"] = _build_cluster_info(cluster)
    request = msgspec.json.encode({"apiVersion": config.api_version, "kind": "ExecCredential", "spec": spec}).decode()
    variables = {variable.name: variable.value for variable in config.env or ()}
    command = kubeconfig_directory / config.command if os.sep in config.command else config.command
    try:
        process = subprocess.run(
            [command, *(config.args or ())],
            stdin=None if is_interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=os.environ | variables | {"KUBERNETES_EXEC_INFO": request},
            timeout=TIMEOUT_SECONDS,
        )
    except OSError as error:
        raise ExecPluginError(f"{prefix} cannot be run: {error.strerror}. {config.install_hint or ''}") from None
    except subprocess.TimeoutExpired:
        raise ExecPluginError(f"{prefix} timed out after {TIMEOUT_SECONDS} seconds") from None
    if process.returncode:
        raise ExecPluginError(f"{prefix} failed with exit status {process.returncode}")
    try:
        credential = msgspec.json.decode(process.stdout, type=_ExecCredential)
    except msgspec.DecodeError as error:
        raise ExecPluginError(f"{prefix} did not print a valid ExecCredential: {error}") from None
    status = credential.status
    if credential.api_version != config.api_version:
        raise ExecPluginError(f"{prefix} returned apiVersion {credential.api_version}, not {config.api_version}")
    if not (status.token or (status.client_certificate_data and status.client_key_data)):
        raise ExecPluginError(f"{prefix} returned neither a token nor a client certificate with its key")
    return status


def _build_cluster_info(cluster: Mapping[str, Any]) -> dict[str, object]:
    extensions = {item["name"]: item.get("extension") for item in cluster.get("extensions") or ()}
    fields = {name: cluster[name] for name in _CLUSTER_FIELDS if name in cluster}
    return fields | {"config": extensions.get(_CLUSTER_EXTENSION)}
