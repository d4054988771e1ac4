"""`kueueui notify-test`: sends a test message to each configured destination."""

import argparse
import os

from kueueui.cli.errors import CommandError
lazy from kueueui.notifications import transport
lazy from kueueui.notifications.routes import format_route_label, parse_routes

TITLE = "Test message from kueueui"
BODY = "This destination is set up correctly. Nobody needs to act."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It reads KUEUEUI_NOTIFY and KUEUEUI_MAIL_URL, and exits with 1 if a destination fails."
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument("--route", metavar="NAME", help="only the route with this name, or number from 1")
    selection.add_argument("--to", metavar="ADDRESS", help="send mail to this address through KUEUEUI_MAIL_URL instead")


def run_command(arguments: argparse.Namespace) -> int:
    exit_status = 0
    for label, service in _select_services(arguments.route, arguments.to):
        try:
            transport.send_message(service, TITLE, BODY)
        except transport.DeliveryError as error:
            print(f"{label}: failed: {error}")
            exit_status = 1
        else:
            print(f"{label}: sent")
    return exit_status


def _select_services(route_name: str | None, address: str | None) -> list[tuple[str, transport.Service]]:
    """Return the label and the service of each destination to test."""
    if address is not None:
        if not transport.MAIL_ADDRESS_PATTERN.fullmatch(address):
            raise CommandError("--to must be one address, such as alice@example.org.")
        return [(address, transport.create_mail_service(os.environ.get("KUEUEUI_MAIL_URL", ""), address))]
    routes = parse_routes(os.environ.get("KUEUEUI_NOTIFY", ""))
    services_by_url: dict[str, tuple[str, transport.Service]] = {}
    for index, (route, service) in enumerate(zip(routes, transport.create_route_services(routes), strict=True)):
        if route_name in (None, route.name or None, str(index + 1)):
            services_by_url.setdefault(route.url, (format_route_label(route, index), service))
    if not services_by_url:
        raise CommandError(f"KUEUEUI_NOTIFY has no route{f' "{route_name}"' if route_name else ''}.")
    return list(services_by_url.values())
