"""Django's error handlers. They require neither authentication nor the database."""

from django.http import HttpRequest, HttpResponse

from kueueui.accounts.errors import render_error


def handle_bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    message = "It is malformed or too large, or the dashboard is not set up to answer under this host name."
    return render_error(request, 400, "bad_request", "The request was refused", message)


def handle_forbidden(request: HttpRequest, exception: Exception) -> HttpResponse:
    return render_error(request, 403, "forbidden", "You may not do this", "Ask an admin of the cluster for the right.")


def handle_not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    return render_error(request, 404, "not_found", "Not found", "There is nothing at this address that you may see.")


def handle_server_error(request: HttpRequest) -> HttpResponse:
    return render_error(request, 500, "server_error", "Something went wrong", "The dashboard's log has the details.")
