"""Renders the OpenAPI document as an HTML page that uses the dashboard's themes and needs no JavaScript."""

import json
from collections import defaultdict
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.html import escape, format_html, format_html_join
from django.utils.safestring import SafeString
from ninja import NinjaAPI


def _format_type(schema: dict[str, Any]) -> SafeString:
    """Format `schema` as a short type description, with links to the objects that it references."""
    if "$ref" in schema:
        return format_html('<a href="#{0}">{0}</a>', schema["$ref"].rpartition("/")[2])
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return format_html_join(" or ", "{}", ([_format_type(choice)] for choice in choices))
    if "enum" in schema:
        return format_html_join(", ", "<code>{}</code>", ([value] for value in schema["enum"]))
    if schema.get("items"):
        return format_html("list of {}", _format_type(schema["items"]))
    if isinstance(schema.get("additionalProperties"), dict):
        return format_html("names, each with {}", _format_type(schema["additionalProperties"]))
    return escape(schema.get("format") or schema.get("type", "anything"))


def _format_bodies(request_or_response: dict[str, Any]) -> list[tuple[str, SafeString]]:
    return [
        (media_type, _format_type(body["schema"]))
        for media_type, body in request_or_response.get("content", {}).items()
    ]


def _format_description(text: str) -> SafeString:
    """Escape `text`, and wrap each span between backticks in a <code> element."""
    segments = [*text.split("`"), ""]
    return format_html_join("", "{}<code>{}</code>", zip(segments[::2], segments[1::2], strict=False))


def show_docs(request: HttpRequest, api: NinjaAPI) -> HttpResponse:
    document = api.get_openapi_schema()
    sections = defaultdict(list)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            parameters = [
                (
                    parameter["name"],
                    parameter.get("description", ""),
                    _format_type(parameter["schema"]),
                    parameter["schema"].get("default"),
                )
                for parameter in operation["parameters"]
                if parameter["in"] == "query"
            ]
            display_fields = {
                "method": method.upper(),
                "path": path,
                "description_html": _format_description(operation.get("description", "").strip()),
                "query": parameters,
                "request_bodies": _format_bodies(operation.get("requestBody", {})),
                "response_bodies": _format_bodies(operation["responses"][200]),
            }
            sections[operation["tags"][0]].append(operation | display_fields)
    objects = [
        (
            name,
            _format_description(schema.get("description", "")),
            [(field, _format_type(field_schema)) for field, field_schema in schema.get("properties", {}).items()]
            or [("", _format_type(schema))],
        )
        for name, schema in sorted(document["components"]["schemas"].items())
    ]
    url = request.build_absolute_uri(next(iter(document["paths"])))
    example = f'curl -H "Authorization: Bearer $TOKEN" {json.dumps(url + "?state=blocked")}'
    return render(request, "api/reference.html", {"sections": dict(sections), "objects": objects, "example": example})
