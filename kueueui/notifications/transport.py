"""Sends one message through Apprise. Apprise's log messages can contain a URL, so they are never passed on."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

# Lazy, because loading Apprise's plugins takes a second.
lazy from apprise import Apprise, AppriseAsset, AppriseResultStatus, NotifyBase, NotifyFormat, NotifyType
lazy from apprise.conversion import convert_between
lazy from apprise.plugins import url_to_dict

from kueueui.notifications.routes import NotifyConfigError, Route, format_route_label

type Service = NotifyBase

SEND_TIMEOUT_SECONDS = 20
# With Apprise's default of 4 s, a slow receiver would get the same message on every retry.
READ_TIMEOUT_SECONDS = 15
# Stricter than RFC 5322, since Apprise splits a recipient at commas and spaces.
MAIL_ADDRESS_PATTERN = re.compile(r"[\w.+-]{1,64}@(?:[a-z0-9-]{1,63}\.){1,8}[a-z][a-z0-9-]{1,62}", re.ASCII | re.I)
_HTTP_STATUS_PATTERN = re.compile(r"error[= ]([1-5]\d\d)\b")

logging.getLogger("apprise").propagate = False
logging.getLogger("urllib3.connection").setLevel(logging.ERROR)  # its warning about bad headers quotes the URL


class DeliveryError(Exception):
    """A message was not accepted. The text is safe to log and to show to an admin."""


def _instantiate_service(url: str | dict[str, Any], description: str) -> Service:
    asset = AppriseAsset(app_id="kueueui", app_desc="kueueui", app_url="", image_url_mask="", image_url_logo="")
    service = Apprise.instantiate(url, asset)
    if service is None:
        raise NotifyConfigError(f"{description} is not a valid Apprise URL, or its service needs another package.")
    # Apprise reports one result for all targets, so a retry for one would repeat the message to the others.
    if len(service) > 1:
        raise NotifyConfigError(f"{description} has {len(service)} targets. Give each target its own route.")
    service.socket_read_timeout = max(service.socket_read_timeout, READ_TIMEOUT_SECONDS)
    return service


def create_route_services(routes: Sequence[Route]) -> list[Service]:
    """Return the service of each of `routes`, without connecting to any. Raises NotifyConfigError."""
    return [
        _instantiate_service(route.url, f"KUEUEUI_NOTIFY: the URL of {format_route_label(route, index)}")
        for index, route in enumerate(routes)
    ]


def create_mail_service(mail_url: str, address: str, headers: Mapping[str, str] = {}) -> Service:
    """Return a service that sends through the server of `mail_url` to `address` alone. Raises NotifyConfigError."""
    is_mail_url = mail_url.startswith(("mailto://", "mailtos://"))
    options = url_to_dict(mail_url) if is_mail_url else None  # type: ignore[no-untyped-call]
    if not options:
        raise NotifyConfigError("KUEUEUI_MAIL_URL must be a mailto:// or mailtos:// URL.")
    # With Web Key Directory lookup, the recipient's address would select a host to connect to.
    options |= {"targets": [address], "cc": [], "bcc": [], "use_wkd": False}
    options["headers"] = {**options.get("headers", {}), **headers}
    return _instantiate_service(options, "KUEUEUI_MAIL_URL")


def validate_destinations(routes: Sequence[Route], mail_url: str) -> None:
    """Raise NotifyConfigError unless Apprise accepts every URL."""
    create_route_services(routes)
    if mail_url:
        create_mail_service(mail_url, "nobody@example.org")


def send_message(
    service: Service, title: str, body: str, link: str = "", footer: str = "", is_warning: bool = False
) -> None:
    """Send `title`, and `body`, `link` and `footer` on separate lines, as plain text. Raises DeliveryError."""
    body_format = NotifyFormat.TEXT
    if service.notify_format == NotifyFormat.MARKDOWN:  # as for Teams, where an escaped URL is not a link
        body_format = NotifyFormat.MARKDOWN
        body, footer = (convert_between(NotifyFormat.TEXT, body_format, text) for text in (body, footer))  # type: ignore[no-untyped-call]
        link = link and f"\n[Open in kueueui]({link})"
    result = Apprise(service).notify(
        "\n".join(filter(None, (body, link, footer))),
        title,
        NotifyType.WARNING if is_warning else NotifyType.INFO,
        body_format=body_format,
        interpret_escapes=False,
        timeout=SEND_TIMEOUT_SECONDS,
    )
    if result:
        return
    log_text = " ".join(entry.message for entry in result.logs())
    if result.status == AppriseResultStatus.TIMEOUT:
        raise DeliveryError(f"no response within {SEND_TIMEOUT_SECONDS} s")
    if match := _HTTP_STATUS_PATTERN.search(log_text):
        raise DeliveryError(f"HTTP status {match[1]}")
    is_connection_error = "connection error" in log_text.lower()
    raise DeliveryError("the connection failed" if is_connection_error else "the message was rejected")
