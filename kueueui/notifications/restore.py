"""Keeps a restored backup from sending messages that were sent already, or that a subscriber has opted out of."""

from typing import NamedTuple

from django.db.models import Exists, OuterRef

from kueueui.notifications.models import Cancellation, Destination, Message, Notice, Subscriber, Subscription


class OptOuts(NamedTuple):
    cancellations: list[Cancellation]
    mail_disabled_keys: list[str]  # of subscribers


def load_opt_outs() -> OptOuts:
    """Call it on the database that is about to be replaced."""
    mail_disabled = Subscriber.objects.filter(is_mail_enabled=False)
    return OptOuts(list(Cancellation.objects.all()), list(mail_disabled.values_list("pk", flat=True)))


def apply_opt_outs(opt_outs: OptOuts) -> None:
    """Apply the `opt_outs` of the replaced database to the restored one."""
    for cancellation in opt_outs.cancellations:
        cancellation.pk = None  # a restored row may have the same id
    Cancellation.objects.bulk_create(
        opt_outs.cancellations,
        update_conflicts=True,
        unique_fields=["subscriber_key", "target"],
        update_fields=["cancelled_at"],
    )
    later_cancellations = Cancellation.objects.filter(
        subscriber_key=OuterRef("subscriber_id"), target=OuterRef("target"), cancelled_at__gte=OuterRef("created_at")
    )
    Subscription.objects.filter(Exists(later_cancellations)).delete()
    for key in opt_outs.mail_disabled_keys:
        Subscriber.objects.filter(pk=key).update(is_mail_enabled=False)


def discard_unsent_messages() -> None:
    """Reset every destination: the messages that followed the backup may have been sent already."""
    Destination.objects.update(since=None, failure_count=0, error="", retry_at=0)
    Notice.objects.update(due_at=None)
    Message.objects.update(is_queued=False, is_unread=False)
