"""The signed token in a mail's unsubscribe link."""

from django.core import signing
from django.db.models import QuerySet

from kueueui.notifications.models import Message, Subscription

_TOKEN_SALT = "kueueui.notifications.unsubscribe"
_TOKEN_KEY_LENGTH = 8


def _create_signer() -> signing.Signer:
    return signing.Signer(salt=_TOKEN_SALT, sep=".")


def build_unsubscribe_path(message: Message) -> str:
    """Return a path that deletes the subscription of `message` without a sign-in, and allows nothing else."""
    # After a restore, the id alone can belong to another person's subscription.
    value = f"{message.subscription_id}-{message.destination_id[-_TOKEN_KEY_LENGTH:]}"
    return f"/notifications/stop/{_create_signer().sign(value)}/"


def select_by_unsubscribe_token(token: str) -> QuerySet[Subscription]:
    """Raises signing.BadSignature."""
    subscription_id, _, key_suffix = _create_signer().unsign(token).partition("-")
    return Subscription.objects.filter(id=subscription_id, subscriber__destination__key__endswith=key_suffix)
