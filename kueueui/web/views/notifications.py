"""The inbox, and the requests that change a person's subscriptions."""

from django.conf import settings
from django.core.exceptions import BadRequest
from django.core.signing import BadSignature
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.views.decorators.http import require_http_methods, require_POST

from kueueui.accounts.errors import render_error
from kueueui.accounts.identity import get_identity
from kueueui.accounts.sessions import redirect_safely
from kueueui.notifications import inbox, subscriptions, targets
from kueueui.notifications.unsubscribe_tokens import select_by_unsubscribe_token
from kueueui.verdicts.queries.verdicts import find_job
from kueueui.web.polling import enable_polling, get_mirror_status, get_request_scope
from kueueui.web.subscription_controls import build_subscription_control
from kueueui.web.url_builders import build_url

MAX_INBOX_MESSAGES = 100
MAX_BROWSER_NOTIFICATIONS = 5  # at one time; the rest are in the inbox


def _get_inbox_version(request: HttpRequest) -> object:
    return inbox.select_messages(get_identity(request)).values_list("id", flat=True).first()


@enable_polling(get_version=_get_inbox_version)
def show_inbox(request: HttpRequest) -> HttpResponse:
    identity, now = get_identity(request), get_mirror_status(request).now
    subscriptions.refresh_subscriber(identity, now)
    subscriber = subscriptions.find_subscriber(identity)
    messages = inbox.filter_visible_messages(inbox.select_messages(identity), get_request_scope(request))
    context = {
        "inbox_messages": messages.select_related("subscription")[:MAX_INBOX_MESSAGES],
        "subscriptions": subscriptions.list_active_subscriptions(identity, now),
        "subscriber": subscriber,
        "address": subscriber.email if subscriber else subscriptions.get_mail_address(identity),
        "has_mail_server": bool(settings.KUEUEUI_MAIL_URL),
        "owner_names": identity.owner_names,
        "subscription": identity.owner_names and build_subscription_control(request, targets.OWN_JOBS, now),
        "path_prefix": build_url("home").removesuffix("/"),
    }
    return render(request, "notifications/inbox.html", context)


def _find_requested_target(request: HttpRequest) -> targets.SubscriptionTarget:
    """A sweep is selected by any one of its jobs, so both kinds of target have the same access check."""
    target_type, namespace, kind, name = (request.POST.get(key, "") for key in ("target", "namespace", "kind", "name"))
    if target_type == "mine":
        return targets.OWN_JOBS
    if target_type not in ("job", "sweep"):
        raise BadRequest('"target" must be job, sweep or mine.')
    row = find_job(get_request_scope(request, namespace), namespace, kind, name)
    if row is None or (target_type == "sweep" and not row.sweep):
        raise Http404
    return targets.build_sweep_target(row) if target_type == "sweep" else targets.build_job_target(row)


def _redirect_back(request: HttpRequest) -> HttpResponse:
    return redirect_safely(request.POST.get("next") or build_url("notifications"))


@require_POST
def create_subscription(request: HttpRequest) -> HttpResponse:
    if settings.KUEUEUI_SOURCE != "cluster":
        raise Http404
    try:
        target = _find_requested_target(request)
        subscriptions.create_subscription(get_identity(request), target, get_mirror_status(request).now)
    except subscriptions.TooManySubscriptions as error:
        return render_error(request, 409, "too_many_subscriptions", "You were not subscribed", str(error))
    return _redirect_back(request)


@require_POST
def delete_subscription(request: HttpRequest) -> HttpResponse:
    subscription_id = request.POST.get("id", "")
    if not (subscription_id.isdecimal() and len(subscription_id) < 19):
        raise BadRequest('"id" must be the number of a subscription.')
    subscription = subscriptions.select_subscriptions(get_identity(request)).filter(id=int(subscription_id))
    subscriptions.cancel_subscriptions(subscription, get_mirror_status(request).now)
    return _redirect_back(request)


@require_POST
def set_mail_preference(request: HttpRequest) -> HttpResponse:
    subscriptions.set_mail_enabled(get_identity(request), request.POST.get("enabled") == "true")
    return _redirect_back(request)


@require_POST
def claim_messages(request: HttpRequest) -> HttpResponse:
    """Answer the poll of static/notifications.js with the messages that no tab has shown yet."""
    identity = get_identity(request)
    subscriptions.refresh_subscriber(identity, get_mirror_status(request).now)
    messages = []
    if inbox.select_messages(identity).filter(is_unread=True).exists():
        claimed = inbox.claim_unread_messages(identity, get_request_scope(request), MAX_BROWSER_NOTIFICATIONS)
        messages = [{"id": message.id, "title": message.title, "body": message.body} for message in reversed(claimed)]
    return JsonResponse({"messages": messages})


@require_http_methods(["GET", "HEAD", "POST"])
def unsubscribe_by_token(request: HttpRequest, token: str) -> HttpResponse:
    """Needs no sign-in, so it names nothing. A GET changes nothing, because mail scanners follow links."""
    try:
        subscription = select_by_unsubscribe_token(token)
    except BadSignature:
        message = "Sign in to stop your notifications instead."
        return render_error(request, 404, "invalid_link", "This link is not valid", message)
    if request.method == "POST":
        subscriptions.cancel_subscriptions(subscription, get_mirror_status(request).now)
    return render(request, "notifications/stop.html", {"is_active": subscription.exists()})
