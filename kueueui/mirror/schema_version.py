"""The schema version of mirrored records. A stored version that differs forces a reset and a relist."""

import functools
import hashlib
from importlib.metadata import version

import msgspec
from django.conf import settings

from kueueui.mirror.watch_state import WatchState
from kueueui.records.snapshot import AnyRecord


def get_schema_version() -> str:
    """Return a hash that changes whenever the same API object might be normalized to a different record."""
    return _compute_schema_version(settings.KUEUEUI_JOB_KINDS, settings.KUEUEUI_OWNER_KEYS, settings.KUEUEUI_SWEEP_KEYS)


@functools.cache
def _compute_schema_version(*options: str) -> str:
    hash_inputs = [version("kueueui"), msgspec.json.schema(AnyRecord), msgspec.json.schema(WatchState), *options]
    return hashlib.sha256(msgspec.json.encode(hash_inputs, order="deterministic")).hexdigest()[:16]
