"""Finds the routes and subscriptions that apply to a job or a finding."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from kueueui.diagnosis.selector_parser import parse_selector
from kueueui.formatting import parse_duration
from kueueui.mirror.queries import find_record
from kueueui.notifications import targets
from kueueui.notifications.models import Destination, Subscription
from kueueui.notifications.route_destinations import get_route_key, get_routes
from kueueui.notifications.routes import EventType, Route
from kueueui.records.base import Timestamp
from kueueui.records.cluster_config import Namespace
from kueueui.scheduler.label_matching import find_unmet_requirements
from kueueui.verdicts.queries.jobs import JobRow

SUBSCRIBER_EVENTS: frozenset[EventType] = frozenset({"blocked", "started", "preempted", "failed", "finished"})


class Recipient(NamedTuple):
    """One route or subscription."""

    destination_key: str
    since: Timestamp  # in whole seconds, like the cluster's timestamps
    synced_at: Timestamp  # when the verdicts first were current for this destination
    events: frozenset[EventType]
    wait_limit: float = 0
    subscription: Subscription | None = None
    aggregates_sweeps: bool = True  # false for a subscription to one job
    waits_since: Timestamp = 0  # the destination's `since`, so that editing a route does not drop the current waits


class RecipientIndex:
    """The recipients at time `now`. Use one per iteration of the step: it caches Namespace labels."""

    def __init__(self, now: Timestamp) -> None:
        self._routes = list(_iter_route_recipients())
        self._by_target: dict[str, list[Recipient]] = defaultdict(list)
        self._by_owner: dict[str, list[Recipient]] = defaultdict(list)
        self._get_namespace = cache(lambda name: find_record("Namespace", "", name))
        start_times = [recipient.waits_since for _, recipient in self._routes]
        for subscription in Subscription.objects.filter(expires_at__gt=now).select_related("subscriber__destination"):
            destination, target = subscription.subscriber.destination, subscription.target
            if destination.since is None:
                continue
            since = int(max(destination.since, subscription.created_at))
            start_times.append(since)
            recipient = Recipient(
                destination.key,
                since,
                destination.synced_at,
                SUBSCRIBER_EVENTS,
                subscription=subscription,
                aggregates_sweeps=targets.parse_job_target(target) is None,
            )
            self._by_target[target].append(recipient)
            for name in subscription.subscriber.owner_names if target == targets.OWN_JOBS.key else ():
                self._by_owner[name].append(recipient)
        self.earliest_since = min(start_times, default=None)  # None if there is no recipient

    def list_job_recipients(self, row: JobRow) -> list[Recipient]:
        """List the recipients of `row`. Of one subscriber's subscriptions, the narrowest comes first."""
        recipients = [
            recipient
            for route, recipient in self._routes
            if (route.queues is None or not route.queues.isdisjoint((row.local_queue, row.cluster_queue)))
            and (route.owners is None or row.owner in map(str.lower, route.owners))
            and self._covers_namespace(route, row.namespace)
        ]
        for target in (targets.format_job_target(row), targets.format_sweep_target(row)):
            recipients += self._by_target.get(target, ())
        return recipients + self._by_owner.get(row.owner, [])

    def list_finding_destinations(self, namespace: str) -> dict[str, bool]:
        """Return, by key, whether each destination of a finding in `namespace` gets every namespace's findings.

        `namespace` is "" for a cluster-scoped finding.
        """
        is_cluster_wide = defaultdict[str, bool](bool)
        for route, recipient in self._routes:
            if "finding" in route.on and self._covers_namespace(route, namespace):
                is_cluster_wide[recipient.destination_key] |= not route.has_namespace_filter
        return is_cluster_wide

    def _covers_namespace(self, route: Route, name: str) -> bool:
        if route.namespaces is not None and name not in route.namespaces:
            return False
        if route.namespace_selector is None:
            return True
        namespace = self._get_namespace(name)
        return isinstance(namespace, Namespace) and not find_unmet_requirements(
            _parse_selector_cached(route.namespace_selector), namespace.labels
        )


_parse_selector_cached = cache(parse_selector)


def _iter_route_recipients() -> Iterator[tuple[Route, Recipient]]:
    keyed_routes = [(get_route_key(route), route) for route in get_routes()]
    destinations = Destination.objects.in_bulk(list(dict(keyed_routes)))
    for key, route in keyed_routes:
        if (destination := destinations.get(key)) and destination.since is not None:
            wait_limit = parse_duration(route.wait_limit) or 0
            since = int(max(destination.since, destination.route_start_times.get(route.fingerprint, 0)))
            waits_since = int(destination.since)
            yield route, Recipient(key, since, destination.synced_at, route.on, wait_limit, waits_since=waits_since)
