"""Writes the watch stream. It has only the versions that exist when the cluster is observed, so it loads quickly."""

import msgspec

from kueueui.cluster import kinds
from kueueui.cluster.normalize import encode_valid_object, normalize_object
from kueueui.records.base import Record
from kueueui.sample.generator.objects import JsonObject

# Without a header that lists them, these would count as unread.
_EMPTY_KINDS = ("DeviceClass", "ResourceClaimTemplate", "ResourceSlice", "PersistentVolumeClaim", "PersistentVolume")


def _find_kind(item: JsonObject) -> kinds.Kind:
    kind = kinds.find_kind(item["apiVersion"], item["kind"])
    assert kind is not None
    return kind


def convert_to_record(item: JsonObject) -> Record:
    record = normalize_object(_find_kind(item), msgspec.json.encode(item), item["apiVersion"])
    assert record is not None
    return record


class WatchStream:
    def __init__(self) -> None:
        header = {"apiVersion": "v1", "kind": "List", "items": [], "kueueui": {"listed": _EMPTY_KINDS}}
        self.lines = [msgspec.json.encode(header) + b"\n"]
        self._staged_events: list[bytes] = []  # without their time
        self._latest_versions: dict[str, bytes] = {}  # by UID

    def stage_object(self, item: JsonObject, is_forced: bool = False) -> None:
        """Add `item` to the next `flush_events`, if its allowlisted fields have changed or `is_forced` is true."""
        encoded = encode_valid_object(_find_kind(item), msgspec.json.encode(item), item["apiVersion"])
        uid = item["metadata"]["uid"]
        if encoded != (previous := self._latest_versions.get(uid)) or is_forced:
            self._latest_versions[uid] = encoded
            self._staged_events.append(b'"type":"%s","object":%s' % (b"MODIFIED" if previous else b"ADDED", encoded))

    def flush_events(self, timestamp: int) -> None:
        self.lines += (b'{"at":%d,%s}\n' % (timestamp, event) for event in self._staged_events)
        self._staged_events.clear()
