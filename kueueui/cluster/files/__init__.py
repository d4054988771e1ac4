"""Reads Kubernetes objects from files. docs/input.md documents the formats and the limits."""

from kueueui.cluster.files.decoder import InputError
from kueueui.cluster.files.manifests import MAX_MANIFEST_BYTES, Manifests, read_manifest_files, read_manifests
from kueueui.cluster.files.snapshots import read_history, read_snapshot

__all__ = [
    "MAX_MANIFEST_BYTES",
    "InputError",
    "Manifests",
    "read_history",
    "read_manifest_files",
    "read_manifests",
    "read_snapshot",
]
