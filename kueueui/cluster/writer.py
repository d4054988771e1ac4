"""All requests that modify the cluster. Only `actions.executor` may import this module."""

from typing import Any

from kueueui.cluster.client import Json
from kueueui.cluster.delegation import AnyClient

TIMEOUT_SECONDS = 8


def create_object(client: AnyClient, collection: str, manifest: Json, dry_run: bool = False) -> Json:
    return _send_write(client, "POST", collection, manifest, "application/json", dry_run)


def patch_object(client: AnyClient, path: str, patch: Json | list[Json], dry_run: bool = False) -> Json:
    """Send `patch` as a JSON Patch if it is a list, or as a JSON Merge Patch if it is a dict."""
    patch_type = "json" if isinstance(patch, list) else "merge"
    return _send_write(client, "PATCH", path, patch, f"application/{patch_type}-patch+json", dry_run)


def add_preconditions(patch: Json | list[Json], uid: str, version: str) -> Json | list[Json]:
    """Return `patch` extended so that the API server rejects it unless `uid` and `version` match the object."""
    preconditions = {"uid": uid, "resourceVersion": version}
    if isinstance(patch, list):
        return [
            *({"op": "replace", "path": f"/metadata/{key}", "value": value} for key, value in preconditions.items()),
            *patch,
        ]
    return patch | {"metadata": patch.get("metadata", {}) | preconditions}


def _send_write(client: AnyClient, method: str, path: str, body: Any, content_type: str, dry_run: bool) -> Json:
    query = {"fieldManager": "kueueui"} | ({"dryRun": "All"} if dry_run else {})
    return client.send_request(
        method, path, query, body=body, content_type=content_type, timeout=TIMEOUT_SECONDS, retry_timeout=0
    )
