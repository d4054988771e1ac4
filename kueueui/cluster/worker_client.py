"""Connects to a MultiKueue worker with a kubeconfig of the operator's. Kueue's own Secrets are never read."""

from kueueui.cluster.client import Client, get_shared_client
from kueueui.cluster.credentials import has_context
from kueueui.cluster.users import NO_IMPERSONATION


def get_worker_client(name: str, kubeconfig: str) -> Client:
    """Use the context `name` if `kubeconfig` has one, so that one file can serve every worker. Raises ClusterError."""
    return get_shared_client(kubeconfig, name if has_context(kubeconfig, name) else "", NO_IMPERSONATION)
