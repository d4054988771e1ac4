"""Rate limit on failed token authentication, per client address."""

import ipaddress
import math
import re
import time

from django.conf import settings
from django.http import HttpRequest

from kueueui.accounts.models import FailedAttempt

MAX_FAILURES = 10
WINDOW_SECONDS = 300
# Some load balancers include the client's port in X-Forwarded-For.
_ADDRESS_WITH_PORT = re.compile(r"^(?:([\d.]+)|\[(.+)\]):\d+$")


class TooManyAttempts(Exception):
    def __init__(self, retry_after: int) -> None:
        super().__init__(f"Too many wrong tokens came from your address. Try again in {retry_after} seconds.")
        self.retry_after = retry_after


def get_client_address(request: HttpRequest) -> str:
    """Return the rate limit key: the client's IPv4 address or IPv6 /64 network.

    Each proxy appends its peer to X-Forwarded-For. Only the last KUEUEUI_PROXY_COUNT entries are trusted, because the
    client controls the others.
    """
    hops = [*request.headers.get("X-Forwarded-For", "").split(","), request.META.get("REMOTE_ADDR", "")]
    for hop in hops[-1 - settings.KUEUEUI_PROXY_COUNT :]:
        try:
            address = ipaddress.ip_address(_ADDRESS_WITH_PORT.sub(r"\1\2", hop.strip()))
        except ValueError:
            continue
        if isinstance(address, ipaddress.IPv4Address):
            return str(address)
        # An IPv6 client can use any address in its /64.
        return str(address.ipv4_mapped or ipaddress.ip_network((int(address), 64), strict=False))
    return ""


def check_limit(address: str) -> None:
    """Raise TooManyAttempts if `address` has MAX_FAILURES failures within WINDOW_SECONDS."""
    window_start = time.time() - WINDOW_SECONDS
    recent_failures = FailedAttempt.objects.filter(address=address, at__gt=window_start).order_by("-at")
    failure_times = list(recent_failures.values_list("at", flat=True)[:MAX_FAILURES])
    if len(failure_times) == MAX_FAILURES:
        raise TooManyAttempts(math.ceil(failure_times[-1] - window_start))


def record_failure(address: str, digest: str) -> None:
    now = time.time()
    FailedAttempt.objects.filter(at__lte=now - WINDOW_SECONDS).delete()
    FailedAttempt.objects.bulk_create([FailedAttempt(address=address, digest=digest, at=now)], ignore_conflicts=True)
