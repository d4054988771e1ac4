"""Behaviour shared by all endpoints: strict query parameters, msgspec encoding, ETags and freshness headers."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from typing import Any

import msgspec
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.utils.cache import get_conditional_response, set_response_etag
from ninja import Router

from kueueui.api import openapi
from kueueui.api.errors import ApiError
from kueueui.diagnosis.render.verdict import to_datetime
from kueueui.mirror import status
from kueueui.verdicts.queries.filters import FILTERS, Filter


class ApiRouter(Router):
    def register_endpoint[ViewT: Callable[..., Any]](
        self,
        method: str,
        path: str,
        response_type: Any,
        *,
        body: Any = None,
        filters: Mapping[str, Filter] | None = None,
        errors: Iterable[int] = (),
    ) -> Callable[[ViewT], ViewT]:
        """Return a decorator that registers a view, which returns a `response_type` value or an HTTP response.

        The view's docstring is published: its first paragraph is the summary, and the rest is the description.
        `response_type` and `body` are msgspec types, or dicts of them by media type. The view decodes its body and
        applies `filters` itself; django-ninja parses its other parameters. `errors` lists additional HTTP statuses.
        """

        def register_view(view: ViewT) -> ViewT:
            _request, *parameters = inspect.signature(view).parameters.values()
            # A trailing underscore escapes a Python keyword, as in `from_`.
            defaults = {
                item.name.removesuffix("_"): item.default for item in parameters if f"{{{item.name}}}" not in path
            }
            single_valued = [name for name, default in defaults.items() if not isinstance(default, list)]
            multi_valued = [*(filters or ()), *(name for name in defaults if name not in single_valued)]

            @wraps(view)
            def handle_request(request: HttpRequest, **arguments: Any) -> HttpResponseBase:
                _validate_query(request, single_valued, multi_valued, filters or ())
                return _build_response(request, status.get_current_status(), view(request, **arguments))

            has_etag = method == "GET" and not isinstance(response_type, dict)
            openapi_extra = {
                "parameters": openapi.describe_filters(filters or {}),
                "responses": openapi.describe_responses(response_type, errors, has_etag),
            }
            if body is not None:
                openapi_extra["requestBody"] = {"required": True, "content": openapi.describe_content(body)}
            summary, _, description = (inspect.getdoc(view) or "").partition("\n\n")
            handle_request.__doc__ = description
            self.add_api_operation(path, [method], handle_request, summary=summary, openapi_extra=openapi_extra)
            return view

        return register_view


def get_filter_parameters(request: HttpRequest, filters: Mapping[str, Filter] = FILTERS) -> dict[str, list[str]]:
    """Return the query parameters of `request` that are keys of `filters`."""
    return {name: values for name, values in request.GET.lists() if name in filters}


def _validate_query(
    request: HttpRequest, single_valued: Collection[str], multi_valued: Collection[str], filters: Collection[str]
) -> None:
    for name, values in request.GET.lists():
        if name not in single_valued and name not in multi_valued:
            valid_names = ", ".join([*multi_valued, *single_valued]) or "none"
            raise ApiError(400, "unknown_parameter", f'There is no parameter "{name}". This path takes {valid_names}.')
        if name in single_valued and len(values) > 1:
            raise ApiError(400, "bad_request", f'"{name}" takes one value.')
        # An unset shell variable in `?namespace=$NAMESPACE` must not select every namespace.
        if (name in FILTERS or name in filters) and not all(value.strip(", \t") for value in values):
            raise ApiError(400, "bad_request", f'"{name}" is blank. Give it a value, or omit it.')
    if "\0" in request.path or any("\0" in value for value in request.GET.values()):  # PostgreSQL rejects NUL
        raise ApiError(400, "bad_request", "The URL contains a NUL character.")


def _build_response(request: HttpRequest, mirror: status.Status, result: object) -> HttpResponseBase:
    if isinstance(result, HttpResponseBase):
        response = result
    else:
        response = json_response = HttpResponse(msgspec.json.encode(result), content_type=openapi.JSON)
        if request.method == "GET":
            # The ETag is a hash of the body, so it reflects the user's scope and the clock as well as the verdicts.
            set_response_etag(json_response)
            response = (
                get_conditional_response(request, etag=json_response["ETag"], response=json_response) or json_response
            )
    response["Kueueui-Data"] = "syncing" if not mirror.synced else "stale" if mirror.stale else "current"
    if as_of := to_datetime(mirror.as_of):
        response["Kueueui-As-Of"] = f"{as_of:%Y-%m-%dT%H:%M:%SZ}"
    return response
