"""Application settings: the cluster to mirror, and which writes to it are enabled."""

from typing import Annotated

import environ
import msgspec
from django.core.exceptions import ImproperlyConfigured

from kueueui.worker_specs import parse_worker_specs

env = environ.Env()

_BOOLEAN_VALUES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def _read_boolean(name: str, default: bool) -> bool:
    """Reject unrecognised values: a misspelt KUEUEUI_READ_ONLY that parsed as false would allow writes."""
    if (value := _BOOLEAN_VALUES.get(str(env.ENVIRON.get(name) or default).lower())) is None:
        raise ImproperlyConfigured(f"{name} must be true or false.")
    return value


def _read_positive_number(name: str, default: float) -> float:
    try:
        positive_float = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
        return float(msgspec.convert(env.ENVIRON.get(name) or default, positive_float, strict=False))
    except msgspec.ValidationError:
        raise ImproperlyConfigured(f"{name} must be a number greater than 0 and at most 1,000,000.") from None


def _read_workers() -> dict[str, str]:
    try:
        return parse_worker_specs(env.list("KUEUEUI_WORKERS", default=[]))
    except ValueError as error:
        raise ImproperlyConfigured(f"KUEUEUI_WORKERS: {error}.") from None


KUEUEUI_KUBECONFIG: str = env.str("KUEUEUI_KUBECONFIG", default="")
KUEUEUI_CONTEXT: str = env.str("KUEUEUI_CONTEXT", default="")
KUEUEUI_NAMESPACES: list[str] = env.list("KUEUEUI_NAMESPACES", default=[])
# The kubeconfig of each MultiKueue worker, by the name of its MultiKueueCluster.
KUEUEUI_WORKERS: dict[str, str] = _read_workers()
KUEUEUI_CLUSTER_NAME: str = env.str("KUEUEUI_CLUSTER_NAME", default="")
# The location of Kueue's ConfigMap, for clusters where Kueue's Deployment cannot be found.
KUEUEUI_KUEUE_NAMESPACE: str = env.str("KUEUEUI_KUEUE_NAMESPACE", default="")
KUEUEUI_KUEUE_CONFIGMAP: str = env.str("KUEUEUI_KUEUE_CONFIGMAP", default="")
KUEUEUI_JOB_KINDS: str = env.str("KUEUEUI_JOB_KINDS", default="")
KUEUEUI_OWNER_KEYS: str = env.str("KUEUEUI_OWNER_KEYS", default="")
KUEUEUI_SWEEP_KEYS: str = env.str("KUEUEUI_SWEEP_KEYS", default="")
# The timeout of each watch request, which also bounds the time to detect a stalled connection.
KUEUEUI_WATCH_SECONDS: float = _read_positive_number("KUEUEUI_WATCH_SECONDS", 10)
# The duration of a step's lease, which bounds the failover delay after its holder crashes.
KUEUEUI_LEASE_SECONDS: float = _read_positive_number("KUEUEUI_LEASE_SECONDS", 12)
# "cluster", "file" or "sample"
KUEUEUI_SOURCE: str = env.str("KUEUEUI_SOURCE", default="cluster")
# Whether `serve` runs the background steps itself, without Celery.
KUEUEUI_EMBEDDED: bool = KUEUEUI_SOURCE == "cluster" and not env.str("REDIS_URL", default="")
KUEUEUI_READ_ONLY: bool = _read_boolean("KUEUEUI_READ_ONLY", False) or KUEUEUI_SOURCE != "cluster"
KUEUEUI_EVENTS: bool = _read_boolean("KUEUEUI_EVENTS", True) and not KUEUEUI_READ_ONLY
KUEUEUI_ACTIONS: bool = _read_boolean("KUEUEUI_ACTIONS", True) and not KUEUEUI_READ_ONLY
KUEUEUI_PUBLIC_URL: str = env.str("KUEUEUI_PUBLIC_URL", default="").rstrip("/")
KUEUEUI_RETENTION_DAYS: float = _read_positive_number("KUEUEUI_RETENTION_DAYS", 30)
# Both contain secrets. env.str() would expand a leading "$".
KUEUEUI_NOTIFY: str = env.ENVIRON.get("KUEUEUI_NOTIFY", "")
KUEUEUI_MAIL_URL: str = env.ENVIRON.get("KUEUEUI_MAIL_URL", "")
# The start of the links in notifications. Without a public URL, `serve` sets it to its own address.
KUEUEUI_LINK_URL: str = KUEUEUI_PUBLIC_URL
