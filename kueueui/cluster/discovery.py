"""API discovery: finds the version at which the cluster serves each resource."""

import threading
import time
from typing import NamedTuple
from urllib.parse import quote

from kueueui.cluster.client import Client, Json
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.kinds import KUEUE_GROUP


class Resource(NamedTuple):
    api_version: str
    plural: str

    def build_path(self, namespace: str = "", name: str = "") -> str:
        parts = [*(["namespaces", namespace] if namespace else []), self.plural, *([name] if name else [])]
        return "/".join([_build_api_root(self.api_version), *(quote(part, safe="") for part in parts)])


class Discovery:
    """Caches discovery responses and errors for `max_age` seconds, so that many kinds share a few requests."""

    def __init__(self, client: Client, max_age: float = 60) -> None:
        self._client = client
        self._max_age = max_age
        self._lock = threading.Lock()
        self._cache: dict[str, tuple[float, Json | ClusterError]] = {}

    def find_resource(self, group: str, plural: str) -> Resource | None:
        """Return the resource at the newest version that serves it, or None if the cluster does not serve it.

        Raises ClusterError if discovery fails, so None is always definite.
        """
        if not group:
            return Resource("v1", plural)
        for version in self._list_versions(group):
            api_version = f"{group}/{version}"
            try:
                resources = self._get_cached(_build_api_root(api_version)).get("resources") or []
            except ClusterError as error:
                if error.status == 404:
                    continue
                raise
            if any(resource["name"] == plural for resource in resources):
                return Resource(api_version, plural)
        return None

    def require_kueue(self) -> None:
        if not self.find_resource(KUEUE_GROUP, "workloads"):
            raise ClusterError(
                f"Kueue is not installed in the cluster at {self._client.server}: it serves no {KUEUE_GROUP} Workloads."
            )

    def get_cluster_uid(self) -> str:
        """Return kube-system's UID, which identifies the cluster at any address, or "" if it cannot be read."""
        try:
            return str(self._get_cached("/api/v1/namespaces/kube-system")["metadata"]["uid"])
        except ClusterError as error:
            if error.status in (403, 404):
                return ""
            raise

    def _list_versions(self, group: str) -> list[str]:
        """Return the versions of `group` in the server's order, which is newest first."""
        groups = self._get_cached("/apis").get("groups") or []
        return [version["version"] for entry in groups if entry["name"] == group for version in entry["versions"]]

    def _get_cached(self, path: str) -> Json:
        with self._lock:
            cached_at, result = self._cache.get(path, (0, None))
            if result is None or time.monotonic() - cached_at > self._max_age:
                try:
                    result = self._client.get_json(path, timeout=10)
                except ClusterError as error:
                    result = error
                self._cache[path] = time.monotonic(), result
        if isinstance(result, ClusterError):
            raise result.with_traceback(None)
        return result


def require_ready(client: Client) -> None:
    """Raise ClusterError if /readyz fails: a starting API server omits custom resources from discovery."""
    try:
        with client.open_response("GET", "/readyz", timeout=10):
            pass
    except ClusterError as error:
        if error.status not in (403, 404):
            raise


def _build_api_root(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
