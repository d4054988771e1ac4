"""The "Notify me" button."""

from typing import NamedTuple

from django.conf import settings
from django.http import HttpRequest

from kueueui.accounts.identity import get_identity
from kueueui.notifications.subscriptions import find_subscription_id
from kueueui.notifications.targets import SubscriptionTarget
from kueueui.records.base import Timestamp


class SubscriptionControl(NamedTuple):
    form_fields: dict[str, str]
    subscription_id: int | None  # set if the person has subscribed


def build_subscription_control(
    request: HttpRequest, target: SubscriptionTarget, now: Timestamp
) -> SubscriptionControl | None:
    """Return None for a file or the sample, whose jobs never change."""
    if settings.KUEUEUI_SOURCE != "cluster":
        return None
    return SubscriptionControl(target.form_fields, find_subscription_id(get_identity(request), target, now))
