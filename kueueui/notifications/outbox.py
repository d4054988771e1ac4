"""Sends queued messages. Each destination has at most one in flight, on its own thread, and its own backoff."""

import logging
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import msgspec
from django.conf import settings
from django.db import transaction
from django.db.models import F

from kueueui.accounts.actor import Actor
from kueueui.accounts.namespace_access import fetch_visible_tenant
from kueueui.cluster.errors import ClusterError
from kueueui.notifications import transport
from kueueui.notifications.escaping import escape_text
from kueueui.notifications.models import Destination, Message, Subscriber
from kueueui.notifications.route_destinations import get_route_key, get_route_labels, get_routes, is_route_key
from kueueui.notifications.routes import MAIL_LABEL
from kueueui.notifications.unsubscribe_tokens import build_unsubscribe_path
from kueueui.records.base import Timestamp

logger = logging.getLogger(__name__)

MAX_CONCURRENT_MAILS = 4
MAX_BACKOFF_SECONDS = 300
# After this many failures, a message lets the later ones go first, in case its content is what is rejected.
ATTEMPTS_PER_ROUND = 5
# Only a sign-in shows that a person is still in their groups. Later than this after a visit, mail names no job.
MAX_GROUP_AGE_SECONDS = 24 * 3600
REMINDER_TITLE = "Sign in to read your new messages"
_REMINDER_BODY = "You have not signed in for a day, so your access cannot be confirmed. Mail resumes when you sign in."


class _MailSuppressedError(Exception):
    """The subscriber has turned mail off, has been asked to sign in, or may no longer see the message's namespace."""


class _Attempt(NamedTuple):
    message: Message
    future: Future[None]
    reminded_subscriber: Subscriber | None = None  # set if a request to sign in is sent instead of `message`


class OutboxSender:
    """Only the calling thread uses the database. `verify_lease` must raise if the step's lease is lost."""

    def __init__(self, verify_lease: Callable[[], None]) -> None:
        self._verify_lease = verify_lease
        routes = get_routes()
        self._services = dict(zip(map(get_route_key, routes), transport.create_route_services(routes), strict=True))
        self._labels = get_route_labels()
        self._executor = ThreadPoolExecutor(len(routes) + MAX_CONCURRENT_MAILS, "notifications")
        self._attempts: dict[str, _Attempt] = {}  # by destination key

    @property
    def has_attempts(self) -> bool:
        return bool(self._attempts)

    def start_due_attempts(self, now: Timestamp) -> None:
        queued = Message.objects.filter(is_queued=True)
        due_keys = set(queued.filter(destination__retry_at__lte=now).values_list("destination_id", flat=True))
        mail_count = len(self._attempts.keys() - self._services.keys())
        for key in due_keys - self._attempts.keys():
            is_mail = not is_route_key(key)
            if is_mail and mail_count >= MAX_CONCURRENT_MAILS:
                continue
            with transaction.atomic():
                self._verify_lease()
                message = (
                    queued.filter(destination_id=key).order_by(F("attempt_count") / ATTEMPTS_PER_ROUND, "id").first()
                )
                subscriber = Subscriber.objects.filter(destination_id=key).first()
            if message and subscriber:
                is_reminder = now - subscriber.visited_at > MAX_GROUP_AGE_SECONDS
                future = self._executor.submit(_send_mail, subscriber, message, is_reminder)
                self._attempts[key] = _Attempt(message, future, subscriber if is_reminder else None)
                mail_count += 1
            elif message and key in self._services:
                self._attempts[key] = _Attempt(
                    message, self._executor.submit(_send_escaped_message, self._services[key], message)
                )

    def wait_for_attempt(self, timeout: float) -> bool:
        """Wait until an attempt ends, for at most `timeout` seconds. Return False at once if none is in flight."""
        wait([attempt.future for attempt in self._attempts.values()], timeout, FIRST_COMPLETED)
        return self.has_attempts

    def record_results(self, now: Timestamp) -> None:
        for key, attempt in list(self._attempts.items()):
            if attempt.future.done():
                self._record_result(key, attempt, now)
                del self._attempts[key]

    def shut_down(self, timeout: float) -> None:
        """Wait for at most `timeout` seconds for the attempts in flight. Call `record_results` afterwards."""
        self._executor.shutdown(wait=False)
        wait([attempt.future for attempt in self._attempts.values()], timeout)

    def _record_result(self, key: str, attempt: _Attempt, now: Timestamp) -> None:
        message, exception = attempt.message, attempt.future.exception()
        destination = Destination.objects.filter(key=key)
        is_suppressed = isinstance(exception, _MailSuppressedError)
        error = _describe_error(exception) if exception and not is_suppressed else ""
        with transaction.atomic():
            self._verify_lease()
            # Not save(): unsubscribing deletes the message.
            Message.objects.filter(id=message.id).update(is_queued=bool(error), attempt_count=F("attempt_count") + 1)
            if not exception and (subscriber := attempt.reminded_subscriber):
                Subscriber.objects.filter(pk=key, visited_at=subscriber.visited_at).update(is_reminded=True)
            if not error:
                destination.update(failure_count=0, error="", sent_at=F("sent_at") if is_suppressed else now)
                return
            failure_count = 1 + (destination.values_list("failure_count", flat=True).first() or 0)
            delay = min(MAX_BACKOFF_SECONDS, 2 ** min(failure_count, 10))
            destination.update(failure_count=failure_count, error=error, retry_at=now + delay)
        if failure_count == 1:
            logger.warning("Cannot send a notification (%s); retrying: %s", self._labels.get(key, MAIL_LABEL), error)


def _send_escaped_message(service: transport.Service, message: Message, footer: str = "") -> None:
    link = settings.KUEUEUI_LINK_URL + message.path
    title, body = escape_text(message.title), escape_text(message.body)
    transport.send_message(service, title, body, link, footer, message.is_warning)


def _describe_error(error: BaseException) -> str:
    """The text of an unexpected exception is omitted, since it may contain a URL."""
    if isinstance(error, ClusterError):
        return "the cluster did not confirm the subscriber's access"
    if isinstance(error, transport.DeliveryError):
        return str(error)
    return f"unexpected {type(error).__name__}"


def _send_mail(subscriber: Subscriber, message: Message, is_reminder: bool) -> None:
    """Raises _MailSuppressedError, DeliveryError, or ClusterError if the access review fails."""
    if not subscriber.can_receive_mail or subscriber.is_reminded:
        raise _MailSuppressedError
    user = msgspec.json.decode(subscriber.actor, type=Actor).user
    if user is None or fetch_visible_tenant(user, message.namespace) != message.tenant:
        raise _MailSuppressedError
    stop_url = settings.KUEUEUI_LINK_URL + build_unsubscribe_path(message)
    headers = {
        "List-Unsubscribe": f"<{stop_url}>",
        "List-Unsubscribe-Post": "List-Unsubscribe=One-Click",
        "Auto-Submitted": "auto-generated",
    }
    service = transport.create_mail_service(settings.KUEUEUI_MAIL_URL, subscriber.email, headers)
    if is_reminder:
        message = Message(title=REMINDER_TITLE, body=_REMINDER_BODY, path="/notifications/")
    _send_escaped_message(service, message, f"\nStop these messages: {stop_url}")
