"""Fetches Kueue's ConfigMap and Lease by name: other ConfigMaps may hold secrets, and other Leases change often."""

import threading
import time
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from kueueui.cluster import kinds
from kueueui.cluster.client import Client
from kueueui.cluster.discovery import Resource
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.installation import DEPLOYMENT_LABELS, apply_override, build_installation, get_replica_start_time
from kueueui.cluster.normalize import normalize_object
from kueueui.cluster.normalize.cluster_config import keep_edit_time
from kueueui.cluster.pager import list_all_items
from kueueui.cluster.schema.decoding import decode_json
from kueueui.cluster.schema.installation import Deployment
from kueueui.cluster.schema.pods import Pod
from kueueui.records.base import Record, Timestamp
from kueueui.records.cluster_config import KueueConfig, KueueInstallation

DEFAULT_LEASE_NAME = KueueConfig(kind="", name="", uid="").lease_name
DEPLOYMENT_SELECTOR = ",".join(f"{key}={value}" for key, value in DEPLOYMENT_LABELS.items())
DEPLOYMENT_REFRESH_SECONDS = 60  # bounds how long verdicts follow the previous release after an upgrade
FORBIDDEN_RETRY_SECONDS = 30


class KueueDeployment(NamedTuple):
    """The settings that are read from the Deployment of Kueue's controller manager."""

    namespace: str
    configmap: str
    installation: KueueInstallation | None


DEFAULT_DEPLOYMENT = KueueDeployment("kueue-system", "kueue-manager-config", None)


class FetchResult(NamedTuple):
    record: Record | None  # None if there is no such object
    raw: bytes = b""
    fetched_at: Timestamp = 0  # when the request was sent, by the API server's clock


def fetch_object(client: Client, kind: kinds.Kind, api_version: str, namespace: str, name: str) -> FetchResult:
    requested_at = time.time()
    path = Resource(api_version, kind.plural).build_path(namespace, name)
    try:
        with client.open_response("GET", path, timeout=10) as response:
            raw = response.data
    except ClusterError as error:
        if error.status == 404:
            return FetchResult(None, fetched_at=requested_at + client.clock.offset)
        raise
    return FetchResult(normalize_object(kind, raw, api_version), raw, requested_at + client.clock.offset)


class KueueConfigReader:
    def __init__(self, client: Client, namespace: str = "", configmap: str = "", is_worker: bool = False) -> None:
        """`namespace` and `configmap` override the values from Kueue's Deployment.

        The release settings describe the manager, so they do not apply if `is_worker`.
        """
        self._is_worker = is_worker
        self._client, self._namespace, self._configmap = client, namespace, configmap
        self._lease_name = DEFAULT_LEASE_NAME
        self.last_config: Record | None = None
        self._lock = threading.Lock()
        self._deployment, self._refresh_at = DEFAULT_DEPLOYMENT, 0.0

    def fetch_config(self) -> FetchResult:
        deployment = self.get_deployment()
        result = fetch_object(
            self._client, kinds.get_kind("ConfigMap"), "v1", deployment.namespace, deployment.configmap
        )
        if isinstance(result.record, KueueConfig):
            self._lease_name = result.record.lease_name
            self.last_config = keep_edit_time(result.record, self.last_config)
            return result._replace(record=self.last_config)
        return result

    def fetch_installation(self) -> KueueInstallation | None:
        namespace, _, installation = self.get_deployment()
        if installation:
            installation = replace(installation, replica_start_times=self._fetch_replica_start_times(namespace))
        return installation if self._is_worker else apply_override(installation)

    def _fetch_replica_start_times(self, namespace: str) -> dict[str, Timestamp]:
        path = Resource("v1", "pods").build_path(namespace)
        try:
            pods = list_all_items(self._client, path, {"labelSelector": DEPLOYMENT_SELECTOR})
        except ClusterError as error:
            if error.status != 403:
                raise
            return {}
        return dict(item for pod in pods for item in get_replica_start_time(decode_json(pod, Pod)).items())

    def fetch_lease(self) -> FetchResult:
        """Fetch the Lease that the last `fetch_config` result names."""
        namespace = self.get_deployment().namespace
        return fetch_object(
            self._client, kinds.get_kind("Lease"), "coordination.k8s.io/v1", namespace, self._lease_name
        )

    def get_deployment(self) -> KueueDeployment:
        with self._lock:
            if time.monotonic() >= self._refresh_at:
                self._refresh_deployment()
            cached = self._deployment
        return cached._replace(
            namespace=self._namespace or cached.namespace, configmap=self._configmap or cached.configmap
        )

    def _refresh_deployment(self) -> None:
        path = Resource("apps/v1", "deployments").build_path(self._namespace)
        try:
            deployments = list_all_items(self._client, path, {"labelSelector": DEPLOYMENT_SELECTOR})
        except ClusterError as error:
            if error.status != 403:
                raise
            # A starting API server briefly returns 403 for every request, so retry soon.
            self._refresh_at = time.monotonic() + FORBIDDEN_RETRY_SECONDS
        else:
            self._deployment = _parse_deployment(deployments[0]) if deployments else DEFAULT_DEPLOYMENT
            self._refresh_at = time.monotonic() + DEPLOYMENT_REFRESH_SECONDS


def _parse_deployment(raw: msgspec.Raw) -> KueueDeployment:
    deployment = decode_json(raw, Deployment)
    volume_configmaps = (volume.config_map.name for volume in deployment.spec.template.spec.volumes)
    configmap = next((name for name in volume_configmaps if "manager-config" in name), DEFAULT_DEPLOYMENT.configmap)
    return KueueDeployment(deployment.metadata.namespace, configmap, build_installation(deployment))
