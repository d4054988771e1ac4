"""Parses KUEUEUI_NOTIFY. No error message or repr contains a route's URL, which is a secret."""

import hashlib
from functools import cache
from typing import Annotated, Literal, override

import msgspec

from kueueui.diagnosis.selector_parser import parse_selector
from kueueui.formatting import parse_duration
from kueueui.records.base import FrozenStruct

type EventType = Literal["blocked", "started", "preempted", "failed", "finished", "waiting", "finding"]

MAX_ROUTES = 200
MAIL_LABEL = "mail to subscribers"


class NotifyConfigError(ValueError):
    """KUEUEUI_NOTIFY or KUEUEUI_MAIL_URL is invalid."""


class Route(FrozenStruct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    """One entry of KUEUEUI_NOTIFY. A job must pass every filter that is set."""

    url: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z][A-Za-z0-9+.-]*://")]
    name: Annotated[str, msgspec.Meta(pattern=r"^[\w .#-]{0,63}\Z")] = ""
    on: Annotated[frozenset[EventType], msgspec.Meta(min_length=1)] = frozenset({"blocked"})
    # An empty list is rejected: treating it as "no filter" would send every tenant's jobs.
    namespaces: Annotated[frozenset[str], msgspec.Meta(min_length=1)] | None = None
    namespace_selector: Annotated[str, msgspec.Meta(pattern=r"\S")] | None = None
    queues: Annotated[frozenset[str], msgspec.Meta(min_length=1)] | None = None
    owners: Annotated[frozenset[str], msgspec.Meta(min_length=1)] | None = None
    wait_limit: str = ""

    def __post_init__(self) -> None:
        parse_selector(self.namespace_selector or "")
        if ("waiting" in self.on) != bool(self.wait_limit):
            raise ValueError('"waitLimit" and the event "waiting" require each other')
        if self.wait_limit and not parse_duration(self.wait_limit):
            raise ValueError('"waitLimit" must be a positive duration, such as 90s, 15m, 2h or 3d')
        if "finding" in self.on and (self.queues or self.owners):
            raise ValueError('the event "finding" cannot be combined with "queues" or "owners"')

    @property
    def fingerprint(self) -> str:
        """A hash of the events and filters, without the URL."""
        sets = (self.on, self.namespaces, self.queues, self.owners)
        fields = [self.namespace_selector, *(sorted(values or ()) for values in sets)]
        return hashlib.sha256(msgspec.json.encode(fields)).hexdigest()

    @property
    def has_namespace_filter(self) -> bool:
        return self.namespaces is not None or self.namespace_selector is not None

    @override
    def __repr__(self) -> str:
        return f"Route(name={self.name!r})"


@cache
def parse_routes(text: str) -> tuple[Route, ...]:
    """Parse the value of KUEUEUI_NOTIFY. Raises NotifyConfigError."""
    try:
        routes = msgspec.json.decode(text.strip() or "[]", type=tuple[Route, ...])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        # msgspec quotes an unknown field or event, and a misplaced URL can be either.
        reason = "a URL is in the wrong field" if "://" in str(error) and "regex" not in str(error) else error
        raise NotifyConfigError(f"KUEUEUI_NOTIFY is not a valid JSON list of routes: {reason}") from None
    if len(routes) > MAX_ROUTES:
        raise NotifyConfigError(f"KUEUEUI_NOTIFY has {len(routes)} routes; the limit is {MAX_ROUTES}.")
    urls_by_name: dict[str, str] = {}
    for route in routes:
        if route.name and urls_by_name.setdefault(route.name, route.url) != route.url:
            raise NotifyConfigError(f'KUEUEUI_NOTIFY has two routes named "{route.name}" with different URLs.')
    return routes


def format_route_label(route: Route, index: int) -> str:
    """Return the text that identifies the route at `index` in logs and on the status page."""
    return route.name or f"route {index + 1} ({route.url.partition('://')[0]})"
