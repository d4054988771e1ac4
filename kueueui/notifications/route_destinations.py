"""The configured routes, and the key and label of each one's Destination."""

from django.conf import settings
from django.utils.crypto import salted_hmac

from kueueui.notifications.routes import Route, format_route_label, parse_routes

ROUTE_PREFIX = "route/"
_KEY_SALT = "kueueui.notifications.recipients"  # stored keys depend on it


def get_routes() -> tuple[Route, ...]:
    return parse_routes(settings.KUEUEUI_NOTIFY)


def get_route_key(route: Route) -> str:
    """Return the key of the route's Destination. A named route keeps its outbox when its URL changes."""
    return ROUTE_PREFIX + (route.name or salted_hmac(_KEY_SALT, route.url, algorithm="sha256").hexdigest())


def is_route_key(destination_key: str) -> bool:
    """Return False for the key of a subscriber."""
    return destination_key.startswith(ROUTE_PREFIX)


def get_route_labels() -> dict[str, str]:
    """Return the labels by destination key. Routes that share a destination get the label of the first."""
    labels: dict[str, str] = {}
    for index, route in enumerate(get_routes()):
        labels.setdefault(get_route_key(route), format_route_label(route, index))
    return labels
