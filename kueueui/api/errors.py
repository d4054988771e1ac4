"""Converts every failure of a REST request to the same JSON error format."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

from django.core.exceptions import RequestDataTooBig, SuspiciousOperation
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed
from ninja import NinjaAPI
from ninja.errors import HttpError, ValidationError

from kueueui.accounts.errors import build_api_error
from kueueui.records.verdict import ResponseStruct
from kueueui.time_ranges import InvalidTime
from kueueui.verdicts.queries.filters import InvalidFilter

logger = logging.getLogger(__name__)


class Problem(ResponseStruct, frozen=True):
    code: str
    message: str


class Error(ResponseStruct, frozen=True):
    error: Problem


class ApiError(Exception):
    """An error response, with its HTTP status and machine-readable code."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def build_not_found_error(object_type: str) -> ApiError:
    """Build the 404 error for both absent and forbidden objects, so that it does not reveal which exist."""
    return ApiError(404, "not_found", f"There is no such {object_type}, or you may not see it.")


def _format_validation_error(detail: dict[str, Any]) -> str:
    if "loc" not in detail:  # only django-ninja's cursor validation omits the location
        return '"cursor" is not a valid cursor for this list.'
    return f'"{detail["loc"][-1]}": {detail["msg"]}.'


def _build_error_response(request: HttpRequest, error: Exception | type[Exception]) -> HttpResponse:
    match error:
        case ApiError():
            return build_api_error(error.status, error.code, str(error))
        case ValidationError():
            return build_api_error(400, "bad_request", " ".join(map(_format_validation_error, error.errors)))
        case RequestDataTooBig():
            return build_api_error(413, "too_large", "The request body is too large.")
        case DatabaseError():
            logger.error("Database error: %s", str(error).partition("\n")[0])
            return build_api_error(503, "database_unavailable", "The database is unavailable. Retry the request.")
    return build_api_error(400, "bad_request", str(error))


def register_error_handlers(api: NinjaAPI) -> None:
    for exception_type in (
        ApiError,
        InvalidFilter,
        InvalidTime,
        DatabaseError,
        HttpError,
        SuspiciousOperation,
        ValidationError,
    ):
        api.add_exception_handler(exception_type, _build_error_response)


def wrap_method_errors(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Convert the 405 responses of `view` to JSON. django-ninja sends them as plain text, before any hook runs."""

    @wraps(view)
    def call_view(request: HttpRequest, **arguments: str) -> HttpResponse:
        response = view(request, **arguments)
        if isinstance(response, HttpResponseNotAllowed):
            allowed = response["Allow"]
            response = build_api_error(
                405, "method_not_allowed", f"{request.method} is not allowed. This path accepts {allowed}."
            )
            response["Allow"] = allowed
        return response

    return call_view


def reject_unknown_path(request: HttpRequest) -> HttpResponse:
    return build_api_error(404, "not_found", "Unknown API path. Paths have no trailing slash; see /api/v1/docs.")
