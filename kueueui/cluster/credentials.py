"""Loads the API server's address and the client's credentials from a kubeconfig or the pod's service account."""

# The kubernetes package's kubeconfig loader has no type annotations.
# mypy: allow-untyped-calls

import math
import os
import threading
import time
import weakref
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import yaml
from kubernetes.client import Configuration
from kubernetes.config import incluster_config
from kubernetes.config.kube_config import ConfigNode, KubeConfigLoader

from kueueui.cluster.connection_pool import create_pool
from kueueui.cluster.errors import ClusterError
from kueueui.cluster.exec_plugin import ExecConfig, run_exec_plugin
from kueueui.cluster.users import ImpersonationOptions, User, build_impersonation_headers

DEFAULT_KUBECONFIG = "~/.kube/config"
# With clock skew, a plugin's new credential can appear to have expired. It is reused for at least this long.
MIN_CREDENTIAL_TTL_SECONDS = 10
# As in kubectl, the exec plugin runs only if the user entry has none of these.
_STATIC_CREDENTIAL_FIELDS = ("token", "tokenFile", "username", "client-certificate", "client-certificate-data")


class Credentials:
    """A server address, an authenticated connection pool, a bearer token and the user to impersonate, if any."""

    def __init__(
        self,
        configuration: Configuration,
        context: str,
        namespace: str,
        impersonated_user: User | None,
        proxy_url: str = "",
        expires_at: float = math.inf,
    ) -> None:
        self.server: str = configuration.host
        self.context = context  # empty for the pod's service account
        self.namespace = namespace
        self.expires_at = expires_at
        self.pool = create_pool(configuration, proxy_url)
        _credentials.add(self)
        self._impersonated_user = impersonated_user
        self._configuration = configuration
        self._proxy_url = proxy_url
        self._lock = threading.Lock()

    def copy_with_token(self, token: str) -> Credentials:
        """Return credentials for the same server that have only `token`: no client certificate and no impersonation."""
        configuration = Configuration(host=self.server, api_key={"BearerToken": f"Bearer {token}"})
        for field in ("ssl_ca_cert", "verify_ssl", "tls_server_name"):
            setattr(configuration, field, getattr(self._configuration, field))
        return Credentials(configuration, self.context, self.namespace, None, self._proxy_url)

    def build_headers(self, impersonate: User | None) -> list[tuple[str, str]]:
        if impersonate and self._impersonated_user:
            # Impersonation does not nest: replacing the headers would use the permissions that `as` gave up.
            name = self._impersonated_user.username
            raise ClusterError(f'kueueui cannot impersonate a user while it impersonates "{name}".', 403, "Forbidden")
        # get_api_key_with_prefix refreshes a service account's or an auth-provider's token.
        with self._lock, _translate_errors("Cannot renew the cluster's credentials"):
            token = self._configuration.get_api_key_with_prefix("BearerToken")
        headers = [("Authorization", token.strip())] if token else []
        user = impersonate or self._impersonated_user
        return headers + build_impersonation_headers(user) if user else headers


_credentials: weakref.WeakSet[Credentials] = weakref.WeakSet()


def close_idle_connections() -> None:
    """Call this before a fork: two processes cannot share a TLS connection."""
    for credentials in _credentials:
        credentials.pool.clear()


def is_cluster_configured() -> bool:
    """Whether a kubeconfig or an in-cluster environment is present. Neither is validated."""
    return bool(_resolve_kubeconfig_paths("")) or incluster_config.SERVICE_HOST_ENV_NAME in os.environ


def has_context(kubeconfig: str, context: str) -> bool:
    with _translate_errors(f"Cannot use the kubeconfig {kubeconfig}"):
        return context in _merge_kubeconfigs(kubeconfig)[1]["contexts"]


def load_credentials(kubeconfig: str, context: str, impersonation: ImpersonationOptions) -> Credentials:
    if paths := _resolve_kubeconfig_paths(kubeconfig):
        with _translate_errors(f"Cannot use the kubeconfig {paths}"):
            return _load_kubeconfig(paths, context, impersonation)
    if context or not is_cluster_configured():
        raise ClusterError(f"There is no kubeconfig: {DEFAULT_KUBECONFIG} does not exist and KUBECONFIG is not set.")
    with _translate_errors("Cannot use the pod's service account"):
        configuration = Configuration()
        incluster_config.load_incluster_config(configuration)
        namespace = Path(incluster_config.SERVICE_TOKEN_FILENAME).with_name("namespace").read_text()
        return Credentials(configuration, "", namespace.strip(), _resolve_impersonated_user({}, impersonation))


def _resolve_kubeconfig_paths(kubeconfig: str) -> str:
    default = Path(DEFAULT_KUBECONFIG).expanduser()
    return kubeconfig or os.environ.get("KUBECONFIG") or (str(default) if default.exists() else "")


def _merge_kubeconfigs(paths: str) -> tuple[str, dict[str, dict[str, ConfigNode]]]:
    """Return the current context, and the entries by section and name. As in kubectl, the first definition wins."""
    candidates = (Path(path).expanduser().absolute() for path in paths.split(os.pathsep) if path)
    files = {path: yaml.safe_load(path.read_bytes()) or {} for path in candidates if path.exists()}
    if not any(files.values()):
        raise ValueError("it is empty" if files else "there is no such file")
    sections: dict[str, dict[str, ConfigNode]] = {"clusters": {}, "contexts": {}, "users": {}}
    for path, content in files.items():
        for section, entries in sections.items():
            for entry in content.get(section) or ():
                entries.setdefault(entry["name"], ConfigNode(f"{section}[name={entry['name']}]", entry, str(path)))
    return next(filter(None, (content.get("current-context") for content in files.values())), ""), sections


def _load_kubeconfig(paths: str, context: str, impersonation: ImpersonationOptions) -> Credentials:
    current_context, sections = _merge_kubeconfigs(paths)
    context = context or current_context
    if context not in sections["contexts"]:
        reason = f'the context "{context}" does not exist' if context else "current-context is not set"
        raise ValueError(f"{reason} (its contexts: {', '.join(sections['contexts']) or 'none'})")
    config = {section: list(entries.values()) for section, entries in sections.items()}
    loader = KubeConfigLoader(config, active_context=context, config_base_path=None)
    context_fields = loader.current_context["context"]
    cluster = sections["clusters"][context_fields["cluster"]]["cluster"]
    if not cluster.safe_get("server"):
        raise ValueError(f'the cluster of the context "{context}" has no server')
    user_entry = sections["users"].get(context_fields.get("user"))
    user_fields = user_entry["user"].value if user_entry else {}
    impersonated_user = _resolve_impersonated_user(user_fields, impersonation)
    expires_at = _apply_exec_plugin(user_entry["user"], cluster) if user_entry else math.inf
    configuration = Configuration(host="")
    loader.load_and_set(configuration)
    namespace, proxy_url = context_fields.get("namespace") or "default", cluster.safe_get("proxy-url") or ""
    return Credentials(configuration, context, namespace, impersonated_user, proxy_url, expires_at)


def _apply_exec_plugin(user: ConfigNode, cluster: ConfigNode) -> float:
    """Replace the `exec` field of `user` with the credential that the plugin returns. Return its expiry time.

    The loader's own plugin support hides prompts, and reruns the plugin for each request in a token's last 5 minutes.
    """
    exec_fields = user.value.pop("exec", None)
    if not exec_fields or any(map(user.safe_get, _STATIC_CREDENTIAL_FIELDS)):
        return math.inf
    cluster_fields = dict(cluster.value)
    if ca_file := cluster_fields.get("certificate-authority"):
        ca_data = (Path(cluster.path).parent / ca_file).read_bytes()
        cluster_fields.setdefault("certificate-authority-data", b64encode(ca_data).decode())
    status = run_exec_plugin(msgspec.convert(exec_fields, ExecConfig), Path(user.path).parent, cluster_fields)
    if status.token:
        user.value["token"] = status.token
    if status.client_certificate_data:
        user.value["client-certificate-data"] = b64encode(status.client_certificate_data.encode()).decode()
        user.value["client-key-data"] = b64encode(status.client_key_data.encode()).decode()
    if not status.expiration_timestamp:
        return math.inf
    return max(status.expiration_timestamp.timestamp(), time.time() + MIN_CREDENTIAL_TTL_SECONDS)


def _resolve_impersonated_user(user_fields: Mapping[str, Any], options: ImpersonationOptions) -> User | None:
    fields = {
        "username": options.username or user_fields.get("as") or "",
        "uid": options.uid or user_fields.get("as-uid") or "",
        "groups": options.groups or user_fields.get("as-groups") or (),
        "extra": user_fields.get("as-user-extra") or {},
    }
    return msgspec.convert(fields, User) if any(fields.values()) else None


@contextmanager
def _translate_errors(prefix: str) -> Iterator[None]:
    """Convert the kubeconfig loader's errors to a ClusterError that starts with `prefix` and has no credentials."""
    try:
        yield
    except yaml.YAMLError as error:
        # The parser's message quotes the line, which may contain a token.
        mark: Any = getattr(error, "problem_mark", None)
        raise ClusterError(f"{prefix}: it is not valid YAML{f' at line {mark.line + 1}' if mark else ''}.") from None
    except AttributeError, KeyError, TypeError:
        raise ClusterError(f"{prefix}: it is not laid out as a kubeconfig.") from None
    except Exception as error:
        reason = str(getattr(error, "strerror", None) or error)
        raise ClusterError(f"{prefix}: {' '.join(reason.split()).rstrip('.')}.") from None
