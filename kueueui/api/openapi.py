"""Builds the OpenAPI document. Its schemas are generated from the response structs, so the two cannot diverge."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec
from ninja import NinjaAPI
from ninja.openapi.schema import REF_TEMPLATE, OpenAPISchema
from ninja.operation import Operation

from kueueui.api.errors import Error
from kueueui.verdicts.queries.filters import MAX_FILTER_VALUES, MAX_VALUE_LENGTH, Filter

JSON = "application/json"
_COMMON_ERROR_STATUSES = (400, 401, 429, 503)


@dataclass(frozen=True)
class _SchemaPlaceholder:
    """Replaced by the schema of `type` once all types are known, since msgspec generates their components together."""

    type: Any


def describe_content(types: Any) -> dict[str, Any]:
    """Build an OpenAPI `content` object. `types` is the type of a JSON body, or a dict of types by media type."""
    types_by_media = types if isinstance(types, dict) else {JSON: types}
    return {media_type: {"schema": _SchemaPlaceholder(body_type)} for media_type, body_type in types_by_media.items()}


def describe_responses(response_type: Any, error_statuses: Iterable[int], has_etag: bool) -> dict[int, Any]:
    body_types = {200: response_type} | dict.fromkeys(sorted({*_COMMON_ERROR_STATUSES, *error_statuses}), Error)
    responses: dict[int, Any] = {
        status: {"description": HTTPStatus(status).phrase, "content": describe_content(body_type)}
        for status, body_type in body_types.items()
    }
    if has_etag:
        responses[304] = {"description": "If-None-Match has the ETag of this response"}
    return responses


def describe_filters(filters: Mapping[str, Filter]) -> list[dict[str, Any]]:
    """Build an OpenAPI query parameter for each of `filters`."""
    return [
        {
            "name": name,
            "in": "query",
            "required": False,
            "description": definition.description,
            "schema": _build_filter_schema(definition),
        }
        for name, definition in filters.items()
    ]


def _build_filter_schema(definition: Filter) -> dict[str, Any]:
    constraints = {"enum": list(definition.choices)} if definition.choices else {"maxLength": MAX_VALUE_LENGTH}
    return {"type": "array", "items": {"type": "string", **constraints}, "maxItems": MAX_FILTER_VALUES}


def _find_placeholders(node: Any) -> Iterator[dict[str, Any]]:
    """Yield the dicts under `node` whose "schema" is a placeholder."""
    if isinstance(node, dict):
        if isinstance(node.get("schema"), _SchemaPlaceholder):
            yield node
        for child in node.values():
            yield from _find_placeholders(child)


def _copy_dicts(node: Any) -> Any:
    return {key: _copy_dicts(child) for key, child in node.items()} if isinstance(node, dict) else node


class Api(NinjaAPI):
    def get_openapi_operation_id(self, operation: Operation) -> str:
        return operation.view_func.__name__

    def get_openapi_schema(self, **options: Any) -> OpenAPISchema:
        document = super().get_openapi_schema(**options)
        document["paths"] = _copy_dicts(document["paths"])  # the routes own some of these dicts, so do not mutate them
        nodes = list(_find_placeholders(document["paths"]))
        schemas, components = msgspec.json.schema_components(
            [node["schema"].type for node in nodes], ref_template=REF_TEMPLATE.format(model="{name}")
        )
        for node, schema in zip(nodes, schemas, strict=True):
            node["schema"] = schema
        document["components"]["schemas"] |= components
        # For documentation only: the middleware authenticates a request before any view runs.
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        return document
