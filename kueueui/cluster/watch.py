"""A single WATCH request."""

import hashlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import urllib3

from kueueui.cluster.client import Client, build_status_error

# Added to timeoutSeconds for the read timeout. A watch that is silent for longer has lost its connection.
GRACE_SECONDS = 5


class WatchEvent(NamedTuple):
    type: str  # ADDED, MODIFIED, DELETED or BOOKMARK
    uid: str
    resource_version: str
    raw: msgspec.Raw

    def compute_identity(self) -> tuple[int, str] | None:
        """Return the resourceVersion and a digest of the object, or None if the resourceVersion is not numeric."""
        if not self.resource_version.isdecimal():
            return None
        return int(self.resource_version), hashlib.blake2b(self.raw, digest_size=8).hexdigest()


class _RawEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Metadata(msgspec.Struct, rename="camel"):
    resource_version: str
    uid: str = ""


class _Object(msgspec.Struct):
    metadata: _Metadata


_event_decoder = msgspec.json.Decoder(_RawEvent)
_object_decoder = msgspec.json.Decoder(_Object)


def watch_resource(
    client: Client, path: str, cursor: str, timeout_seconds: int, on_open: Callable[[urllib3.BaseHTTPResponse], None]
) -> Iterator[list[WatchEvent]]:
    """Yield batches of the events after the resourceVersion `cursor` as they arrive, for `timeout_seconds`.

    `on_open` receives the response, so that another thread can shut it down.
    Raises ClusterError with status 410 if `cursor` has expired.
    """
    query = {
        "watch": "true",
        "resourceVersion": cursor,
        "allowWatchBookmarks": "true",
        "timeoutSeconds": str(timeout_seconds),
    }
    with client.open_response("GET", path, query, timeout=timeout_seconds + GRACE_SECONDS) as response:
        on_open(response)
        deadline = time.monotonic() + timeout_seconds
        partial_line = b""
        while chunk := response.read1(2**20):
            complete_lines, _, partial_line = (partial_line + chunk).rpartition(b"\n")
            if raw_events := _event_decoder.decode_lines(complete_lines):
                yield list(map(_decode_event, raw_events))
            if connection_socket := getattr(response.connection, "sock", None):
                # The timeout applies to each read, so an event would otherwise extend the deadline.
                connection_socket.settimeout(max(0, deadline - time.monotonic()) + GRACE_SECONDS)


def _decode_event(raw_event: _RawEvent) -> WatchEvent:
    if raw_event.type == "ERROR":
        raise build_status_error(msgspec.json.decode(raw_event.object, type=dict[str, Any]))
    metadata = _object_decoder.decode(raw_event.object).metadata
    return WatchEvent(raw_event.type, metadata.uid, metadata.resource_version, raw_event.object)
