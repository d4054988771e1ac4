"""The sample's period, and the parts that its Kubernetes objects share."""

import uuid
from datetime import UTC, datetime
from typing import Any

from kueueui.time_ranges import DAY

type JsonObject = dict[str, Any]

MINUTE = 60
END = int(datetime(2026, 11, 19, 15, 20, tzinfo=UTC).timestamp())  # a Thursday afternoon
LAST_MIDNIGHT = END // DAY * DAY
START = LAST_MIDNIGHT - 14 * DAY
INSTALLED_AT = START - 200 * DAY
KUEUE_API = "kueue.x-k8s.io/v1beta2"
GPU = "nvidia.com/gpu"


def format_rfc3339(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%FT%TZ}"


def build_uid(kind: str, namespace: str, name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{kind}/{namespace}/{name}"))


def build_object(
    api_version: str,
    kind: str,
    name: str,
    namespace: str = "",
    created_at: int = INSTALLED_AT,
    metadata: JsonObject | None = None,
    **body: Any,
) -> JsonObject:
    identity = {"name": name, "namespace": namespace, "uid": build_uid(kind, namespace, name)}
    metadata = identity | {"creationTimestamp": format_rfc3339(created_at)} | (metadata or {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def build_condition(
    condition_type: str, status: bool, timestamp: int, reason: str = "", message: str = ""
) -> JsonObject:
    return {
        "type": condition_type,
        "status": str(status),
        "lastTransitionTime": format_rfc3339(timestamp),
        "reason": reason,
        "message": message,
    }
