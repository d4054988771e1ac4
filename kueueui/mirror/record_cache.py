"""A copy of some kinds' live records, which decodes only the rows that have changed."""

from collections.abc import Collection

from kueueui.mirror.queries import get_live_objects, load_records_by_uid
from kueueui.records.base import Record


class RecordCache:
    def __init__(self) -> None:
        self._records: dict[str, Record] = {}  # by UID
        self._sequences: dict[str, int] = {}

    def list_records(self) -> list[Record]:
        return list(self._records.values())

    def read_changes(self, kinds: Collection[str]) -> tuple[list[Record], list[str]]:
        """Update the copy to the records of `kinds`. Return those that have changed, and the UIDs that were removed."""
        sequences = dict(get_live_objects().filter(kind__in=kinds).values_list("uid", "sequence"))
        outdated_uids = [uid for uid, sequence in sequences.items() if self._sequences.get(uid) != sequence]
        changed = load_records_by_uid(outdated_uids)
        removed = [uid for uid in self._records if uid not in sequences]
        for uid in removed:
            del self._records[uid]
        self._records.update((record.uid, record) for record in changed)
        self._sequences = sequences
        return changed, removed
