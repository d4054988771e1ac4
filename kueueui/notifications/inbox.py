"""A signed-in person's messages, for the inbox page and for browser notifications."""

from collections.abc import Sequence

from django.db import transaction
from django.db.models import QuerySet

from kueueui.accounts.identity import Identity
from kueueui.notifications.models import Message
from kueueui.notifications.subscriptions import get_subscriber_key
from kueueui.verdicts.scope import Scope


def select_messages(identity: Identity) -> QuerySet[Message]:
    """Select the person's messages, newest first. Pass the result to `filter_visible_messages` before showing any."""
    return Message.objects.filter(destination_id=get_subscriber_key(identity)).order_by("-id")


def filter_visible_messages(messages: QuerySet[Message], scope: Scope) -> QuerySet[Message]:
    return messages if scope.tenants is None else messages.filter(tenant__in=list(scope.tenants.values()))


def claim_unread_messages(identity: Identity, scope: Scope, limit: int) -> Sequence[Message]:
    """Mark all messages as read, and return the newest `limit` unread ones in `scope`. Only one caller gets each."""
    with transaction.atomic():
        unread = select_messages(identity).filter(is_unread=True)
        claimed = select_messages(identity).filter(id__in=list(unread.select_for_update().values_list("id", flat=True)))
        claimed.update(is_unread=False)
        return list(filter_visible_messages(claimed, scope)[:limit])
