"""The delivery status of each destination, for the status page and the metrics."""

from typing import NamedTuple

from django.conf import settings
from django.db.models import Count, Q

from kueueui.notifications.models import Destination
from kueueui.notifications.route_destinations import get_route_labels, is_route_key
from kueueui.notifications.routes import MAIL_LABEL
from kueueui.records.base import Timestamp


class DeliveryStatus(NamedTuple):
    """The status of one route's destination, or of all mail to subscribers."""

    label: str
    queued_count: int
    error: str  # empty unless a queued message, or a route's latest message, has failed
    sent_at: Timestamp | None


def list_delivery_statuses() -> list[DeliveryStatus]:
    labels = get_route_labels()
    if not (labels or settings.KUEUEUI_MAIL_URL):
        return []
    rows = Destination.objects.annotate(queued_count=Count("messages", filter=Q(messages__is_queued=True)))
    stored = {row.key: DeliveryStatus("", row.queued_count, row.error, row.sent_at) for row in rows}
    idle = DeliveryStatus("", 0, "", None)
    statuses = [stored.get(key, idle)._replace(label=label) for key, label in labels.items()]
    if settings.KUEUEUI_MAIL_URL:
        subscribers = [entry for key, entry in stored.items() if not is_route_key(key)]
        statuses.append(
            DeliveryStatus(
                MAIL_LABEL,
                sum(entry.queued_count for entry in subscribers),
                next((entry.error for entry in subscribers if entry.error and entry.queued_count), ""),
                max((entry.sent_at for entry in subscribers if entry.sent_at), default=None),
            )
        )
    return statuses
