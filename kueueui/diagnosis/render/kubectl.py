"""Builds every kubectl command that the product offers, quoted for a POSIX shell.

Names, kinds and labels come from tenants. Quoting protects them from the shell but not from kubectl, which reads
`--all` as an option, `all` as a category and `a,b` as two kinds. So a builder returns None unless its inputs are valid.
"""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, LiteralString

from kueueui.scheduler.label_matching import is_dns_label, is_label_key, is_label_value, is_object_name

TOUCH_ANNOTATION = "kueueui/touched"
# Fully qualified, because Kubernetes has its own Workload kind that the short name can resolve to.
WORKLOAD_RESOURCE = "workloads.kueue.x-k8s.io"
_INVOCATION = re.compile(r"""'[^']*'|"[^"]*"|((?:^|\| |\n)kubectl)""")


def _is_valid_target(resource: str, names: Sequence[str], namespace: str) -> bool:
    return resource != "all" and all(map(is_object_name, (resource, *names))) and is_dns_label(namespace or "default")


def _build_command(
    verb: str, resource: str, names: Sequence[str], arguments: Iterable[str], namespace: str
) -> str | None:
    if not _is_valid_target(resource, names, namespace):
        return None
    return shlex.join(["kubectl", *(["-n", namespace] if namespace else []), verb, resource, *names, *arguments])


def _encode_compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _format_assignments(values: Mapping[str, str | None]) -> list[str] | None:
    """Format labels as kubectl arguments, or return None if one is invalid. A None value removes its key."""
    if not all(is_label_key(key) and is_label_value(value or "") for key, value in values.items()):
        return None
    return [f"{key}-" if value is None else f"{key}={value}" for key, value in values.items()]


def build_kubectl_command(
    verb: LiteralString, resource: str, *names: str, options: Sequence[LiteralString] = (), namespace: str = ""
) -> str | None:
    """Build a command for the objects `names`, or for the whole collection. `verb` and `options` are constants."""
    return _build_command(verb, resource, names, options, namespace)


def build_select_command(resource: str, key: str, value: str, namespace: str) -> str | None:
    """Build a command that lists the objects with the label `key`=`value`."""
    selector = _format_assignments({key: value})
    return _build_command("get", resource, (), ["-l", *selector], namespace) if selector else None


def build_logs_command(namespace: str) -> str | None:
    """Build a command that prints the log of the Kueue controller in `namespace`."""
    if not is_dns_label(namespace):
        return None
    return f"kubectl -n {namespace} logs -l app.kubernetes.io/name=kueue --tail=200"


def build_restart_command(namespace: str) -> str | None:
    """Build a command that restarts the Kueue controller in `namespace`."""
    if not is_dns_label(namespace):
        return None
    return f"kubectl -n {namespace} rollout restart deployment -l app.kubernetes.io/name=kueue"


def build_pod_logs_command(pod: str, container: str, namespace: str, is_previous: bool) -> str | None:
    if not is_dns_label(container):
        return None
    return _build_command("logs", pod, (), ["-c", container, *(["--previous"] if is_previous else [])], namespace)


def build_patch_command(resource: str, name: str, patch: Any, namespace: str = "", status: bool = False) -> str | None:
    """Build `kubectl patch`. A list is sent as a JSON Patch and a dict as a merge patch."""
    options = ["--subresource=status"] if status else []
    options += ["--type=json" if isinstance(patch, list) else "--type=merge", "-p", _encode_compact_json(patch)]
    return _build_command("patch", resource, [name], options, namespace)


def build_create_command(api_version: str, kind: str, name: str, namespace: str = "", **fields: Any) -> str | None:
    if not _is_valid_target(kind.lower(), [name], namespace):
        return None
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    manifest = {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}
    return f"printf %s {shlex.quote(_encode_compact_json(manifest))} | kubectl create -f -"


def build_label_command(
    resource: str, names: Sequence[str], labels: Mapping[str, str | None], namespace: str = ""
) -> str | None:
    """Build a command that sets `labels` on the objects `names`. A None value removes its label."""
    assignments = _format_assignments(labels)
    return _build_command("label", resource, names, [*assignments, "--overwrite"], namespace) if assignments else None


def build_touch_command(resource: str, name: str, namespace: str) -> str | None:
    """Build a command that updates an annotation, which makes Kueue reconcile the job immediately."""
    command = _build_command("annotate", resource, [name], ["--overwrite"], namespace)
    return command and f'{command} {TOUCH_ANNOTATION}="$(date +%s)"'


def add_context(command: str | None, context: str) -> str | None:
    """Add `--context` to each kubectl invocation in `command`, and leave its quoted arguments as they are."""
    if not command or not is_object_name(context):
        return None
    return _INVOCATION.sub(lambda match: f"{match[0]} --context {context}" if match[1] else match[0], command)


def build_while_scaled_down_command(name: str, namespace: str, replica_count: int, command: str | None) -> str | None:
    """Run `command` once the Deployment `name` has no ready replica, and scale it back up even if `command` fails."""
    scale_down, scale_up = (
        _build_command("scale", "deployment", [name], [f"--replicas={count}"], namespace)
        for count in (0, replica_count)
    )
    # `kubectl wait` cannot wait for this field, because it is absent when 0.
    get_ready = _build_command("get", "deployment", [name], ["-o", "jsonpath={.status.readyReplicas}"], namespace)
    if not (command and scale_down):
        return None
    return f'{scale_down} && {{\nwhile [ -n "$({get_ready})" ]; do sleep 1; done\n{command}\n{scale_up}\n}}'


def join_commands(commands: Iterable[str | None]) -> str | None:
    """Chain `commands` so that a failure stops the rest. Return None if there are none, or if any is None."""
    steps = list(commands)
    return " &&\n".join(filter(None, steps)) if steps and all(steps) else None
