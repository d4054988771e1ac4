"""The progress and health of each kind's watch or poll."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from kueueui.records.base import FrozenStruct, Timestamp

# starting: in the first attempt since the mirror step started.
# syncing: reconnecting or relisting.
# absent: the API server does not serve the kind.
# unread: the kind is not in the input file, or the object was not found under its expected name.
type State = Literal["starting", "syncing", "current", "absent", "forbidden", "failing", "unread"]

# The API group of each kind that authentication and authorization create. Their states report the right to do so.
REVIEW_KINDS = {"TokenReview": "authentication.k8s.io", "SubjectAccessReview": "authorization.k8s.io"}


class WatchState(FrozenStruct, frozen=True):
    """The read state of one kind, either cluster-wide or in one namespace."""

    kind: str
    namespace: str = ""
    state: State = "starting"
    problem: str = ""
    rbac_rule: str = ""  # in state "forbidden", the missing RBAC rule as YAML
    error_count: int = 0  # cumulative count of failed attempts
    api_version: str = ""
    cursor: str = ""  # the resourceVersion to resume the watch from
    # The resourceVersion and digest of the last event since the list. A resumed watch must replay that event.
    last_event: tuple[int, str] | None = None
    listed_at: Timestamp | None = None  # time of the last complete list
    gap_ended_at: Timestamp | None = None  # when it was last listed without the events that preceded the list
    current_at: Timestamp | None = None  # when the stored records were last known to match the cluster
    received_count: int = 0  # count of objects received so far in the latest list
    expected_count: int | None = None  # total count of objects in that list
    optional: bool = False  # if true, a failure does not make the verdicts stale
    is_assumed_empty: bool = False  # the input file has none of this kind, and does not say that it was listed

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.namespace}"

    @property
    def healthy(self) -> bool:
        return self.state in ("current", "absent")


_decoder = msgspec.json.Decoder(list[WatchState])


def encode_watch_states(watch_states: Iterable[WatchState]) -> str:
    return msgspec.json.encode(list(watch_states)).decode()


def decode_watch_states(text: str) -> list[WatchState]:
    return _decoder.decode(text)
