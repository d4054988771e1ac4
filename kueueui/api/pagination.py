"""Cursor pagination. A cursor has the last result's id or sort key, so a change to others cannot skip or repeat one."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any
from urllib.parse import urlencode

import msgspec
from django.db import connection
from django.db.models import Exists, Model, OuterRef, QuerySet
from django.http import HttpRequest
from ninja.pagination import CursorPagination
from ninja.params.functions import Query

from kueueui.api.errors import ApiError

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
PageSize = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE, description="The maximum number of results per page.")]
Cursor = Annotated[str, Query(description="The pagination cursor, from the previous page's `next` URL.")]
_INVALID_CURSOR_MESSAGE = '"cursor" is not a valid cursor for this list.'


class Page[ResultT](msgspec.Struct):
    results: list[ResultT]
    next: str | None = None


def build_page[RowT: Model, ResultT](
    request: HttpRequest,
    rows: QuerySet[RowT],
    serialize_rows: Callable[[list[RowT]], Iterable[ResultT]],
    cursor: str,
    page_size: int,
    newest_first: bool = False,
) -> Page[ResultT]:
    paginator = CursorPagination(ordering=("-id" if newest_first else "id",), max_page_size=MAX_PAGE_SIZE)
    page = paginator.paginate_queryset(rows, paginator.Input(cursor=cursor, page_size=page_size), request)
    return Page(list(serialize_rows(page["results"])), page["next"])


def build_list_page[RowT: Model, ResultT](
    request: HttpRequest,
    rows: list[RowT],
    serialize_rows: Callable[[list[RowT]], Iterable[ResultT]],
    cursor: str,
    page_size: int,
) -> Page[ResultT]:
    """Like `build_page`, for `rows` that are not in the order of their ids. The cursor is the last row's id."""
    cursors = ["", *(str(row.pk) for row in rows)]
    if cursor not in cursors:
        raise ApiError(400, "bad_request", _INVALID_CURSOR_MESSAGE)
    start = cursors.index(cursor)
    end = start + page_size
    next_url = build_next_url(request, cursors[end]) if end < len(rows) else None
    return Page(list(serialize_rows(rows[start:end])), next_url)


def build_keyset_page[ItemT, ResultT](
    request: HttpRequest,
    items: Iterable[ItemT],
    serialize_items: Callable[[list[ItemT]], Iterable[ResultT]],
    get_key: Callable[[ItemT], tuple[Any, ...]],
    last_key: tuple[Any, ...],
    page_size: int,
) -> Page[ResultT]:
    """Return the first `items` after `last_key`, which is from `decode_cursor`, in the order of their unique keys."""
    remaining = sorted((item for item in items if get_key(item) > last_key), key=get_key)
    next_url = None
    if len(remaining) > page_size:
        cursor = urlsafe_b64encode(msgspec.json.encode(get_key(remaining[page_size - 1]))).decode()
        next_url = build_next_url(request, cursor)
    return Page(list(serialize_items(remaining[:page_size])), next_url)


def decode_cursor(cursor: str, key_type: Any) -> tuple[Any, ...]:
    """Decode the cursor of a `build_keyset_page`. No cursor is the empty key, which precedes every other."""
    try:
        return msgspec.json.decode(urlsafe_b64decode(cursor), type=key_type) if cursor else ()
    except ValueError:
        raise ApiError(400, "bad_request", _INVALID_CURSOR_MESSAGE) from None


def build_next_url(request: HttpRequest, cursor: str) -> str:
    return request.build_absolute_uri("?" + urlencode(request.GET.dict() | {"cursor": cursor}))


def iter_batches[RowT: Model](rows: QuerySet[RowT, Any]) -> Iterator[list[RowT]]:
    """Yield all `rows` in batches, for a streaming response.

    Each batch is a separate query, because a long read blocks SQLite's WAL checkpoints.
    """
    # Without the subquery, SQLite would use a filter's index, and scan and sort all matching rows for every batch.
    # With it, PostgreSQL chooses a quadratic join while its statistics predate the rows.
    if connection.vendor == "sqlite":
        rows = rows.model._default_manager.filter(Exists(rows.filter(pk=OuterRef("pk"))))
    ordered_rows = rows.order_by("pk")
    batch = list(ordered_rows[:MAX_PAGE_SIZE])
    while batch:
        yield batch
        batch = list(ordered_rows.filter(pk__gt=batch[-1].pk)[:MAX_PAGE_SIZE])
