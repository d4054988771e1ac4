"""Selects the SQLite file of a cluster and a set of namespaces."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from kueueui.cluster.client import Client
from kueueui.cluster.discovery import Discovery
from kueueui.cluster.errors import ClusterError


def find_database_path(directory: Path, client: Client, namespaces: list[str]) -> Path:
    """Return the file that is named after the cluster's UID, or during an outage the last one used for its URL."""
    try:
        identity = " ".join([Discovery(client).get_cluster_uid() or client.server, *namespaces])
    except ClusterError as error:
        if error.is_outage and (candidates := list(_iter_databases(directory, client.server, namespaces))):
            return max(candidates)[1]
        raise
    return directory / f"cluster-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.sqlite3"


def _iter_databases(directory: Path, server: str, namespaces: list[str]) -> Iterator[tuple[float, Path]]:
    """Yield the last heartbeat and the path of each database that mirrors `namespaces` from `server`."""
    for path in directory.glob("cluster-*.sqlite3"):
        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as database:
            query = "SELECT heartbeat_at, namespaces FROM mirror_mirrorstate WHERE server = ?"
            for heartbeat_at, namespaces_json in database.execute(query, [server]).fetchall():
                if json.loads(namespaces_json or "[]") == namespaces:
                    yield heartbeat_at, path
