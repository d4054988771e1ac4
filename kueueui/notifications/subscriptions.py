"""A signed-in person's subscriptions."""

import hashlib
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import QuerySet
from django.dispatch import receiver

from kueueui.accounts.identity import Identity, oidc_signed_in
from kueueui.mirror.status import get_current_time
from kueueui.notifications.models import Cancellation, Destination, Subscriber, Subscription
from kueueui.notifications.targets import OWN_JOBS, SubscriptionTarget, parse_job_target
from kueueui.notifications.transport import MAIL_ADDRESS_PATTERN
from kueueui.records.base import Timestamp
from kueueui.verdicts.queries.jobs import select_job_rows
from kueueui.verdicts.scope import ALL_NAMESPACES

MAX_SUBSCRIPTIONS = 100
SUBSCRIPTION_TTL_SECONDS = 30 * 24 * 3600
_RENEWAL_INTERVAL_SECONDS = 24 * 3600
_VISIT_RESOLUTION_SECONDS = 600  # so that most polls write nothing


class TooManySubscriptions(Exception):
    """The message is shown to the user."""


def get_subscriber_key(identity: Identity) -> str:
    # The prefix keeps the operator apart from a user with the same display name.
    digest = hashlib.sha256(identity.actor.name.encode()).hexdigest()
    return f"{'operator' if identity.actor.is_operator else 'user'}/{digest}"


def _build_visit_fields(identity: Identity, now: Timestamp, is_new: bool = False) -> dict[str, object]:
    fields: dict[str, object] = {
        "actor": msgspec.json.encode(identity.actor).decode(),
        "visited_at": now - now % _VISIT_RESOLUTION_SECONDS,
        "is_reminded": False,
    }
    if is_new or identity.has_profile:
        fields |= {"owner_names": list(identity.owner_names), "email": get_mail_address(identity)}
    return fields


def get_mail_address(identity: Identity) -> str:
    return identity.email if MAIL_ADDRESS_PATTERN.fullmatch(identity.email) else ""


def find_subscriber(identity: Identity) -> Subscriber | None:
    return Subscriber.objects.filter(pk=get_subscriber_key(identity)).first()


def select_subscriptions(identity: Identity) -> QuerySet[Subscription]:
    """Select the person's subscriptions, including expired ones."""
    return Subscription.objects.filter(subscriber_id=get_subscriber_key(identity))


def find_subscription_id(identity: Identity, target: SubscriptionTarget, now: Timestamp) -> int | None:
    subscriptions = select_subscriptions(identity).filter(target=target.key, expires_at__gt=now)
    return subscriptions.values_list("id", flat=True).first()


def list_active_subscriptions(identity: Identity, now: Timestamp) -> list[Subscription]:
    """List the subscriptions that can still produce a message, newest first."""
    subscriptions = select_subscriptions(identity).filter(expires_at__gt=now).order_by("-id")
    job_ids = {subscription: parse_job_target(subscription.target) for subscription in subscriptions}
    jobs = select_job_rows(ALL_NAMESPACES).filter(id__in=list(filter(None, job_ids.values())))
    unfinished_ids = {job_id for job_id, state in jobs.values_list("id", "state") if state != "finished"}
    return [subscription for subscription, job_id in job_ids.items() if job_id is None or job_id in unfinished_ids]


def create_subscription(identity: Identity, target: SubscriptionTarget, now: Timestamp) -> None:
    """The caller must have checked that the person may see `target`. Raises TooManySubscriptions."""
    if find_subscription_id(identity, target, now):
        return
    if len(list_active_subscriptions(identity, now)) >= MAX_SUBSCRIPTIONS:
        raise TooManySubscriptions(f"You have {MAX_SUBSCRIPTIONS} subscriptions, which is the limit. Stop one first.")
    fields = {
        "title": target.title,
        "path": target.path,
        "created_at": now,
        "expires_at": now + SUBSCRIPTION_TTL_SECONDS,
    }
    with transaction.atomic():
        destination, _ = Destination.objects.get_or_create(key=get_subscriber_key(identity), defaults={"since": now})
        subscriber, _ = Subscriber.objects.update_or_create(
            _build_visit_fields(identity, now), _build_visit_fields(identity, now, is_new=True), destination=destination
        )
        Subscription.objects.update_or_create(fields, subscriber=subscriber, target=target.key)
        Cancellation.objects.filter(subscriber_key=subscriber.pk, target=target.key).delete()


def cancel_subscriptions(subscriptions: QuerySet[Subscription], now: Timestamp) -> None:
    """Delete `subscriptions`, and record that so that restoring an earlier backup does not recreate them."""
    with transaction.atomic():
        for key, target in subscriptions.values_list("subscriber_id", "target"):
            Cancellation.objects.update_or_create({"cancelled_at": now}, subscriber_key=key, target=target)
        subscriptions.delete()
        # By this age, the subscription has expired in every backup.
        Cancellation.objects.filter(cancelled_at__lt=now - SUBSCRIPTION_TTL_SECONDS).delete()


def refresh_subscriber(identity: Identity, now: Timestamp) -> None:
    """Store the person's current groups and address, and renew the subscription to all of their jobs."""
    if (subscriber := find_subscriber(identity)) is None:
        return
    fields = _build_visit_fields(identity, now)
    if any(getattr(subscriber, name) != value for name, value in fields.items()):
        Subscriber.objects.filter(pk=subscriber.pk).update(**fields)
    renewed_expiry = now + SUBSCRIPTION_TTL_SECONDS
    own_jobs = subscriber.subscriptions.filter(
        target=OWN_JOBS.key, expires_at__range=(now, renewed_expiry - _RENEWAL_INTERVAL_SECONDS)
    )
    if own_jobs.exists():
        own_jobs.update(expires_at=renewed_expiry)


@receiver(oidc_signed_in)
def _refresh_subscriber_at_sign_in(identity: Identity, **_: Any) -> None:
    refresh_subscriber(identity, get_current_time())


def set_mail_enabled(identity: Identity, is_enabled: bool) -> None:
    Subscriber.objects.filter(pk=get_subscriber_key(identity)).update(is_mail_enabled=is_enabled)
