"""Paginated LIST requests."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from kueueui.cluster.client import Client, Query
from kueueui.cluster.errors import ClusterError

PAGE_SIZE = 1000
PAGE_TIMEOUT_SECONDS = 70  # above the API server's own timeout of 60
PROBE_TIMEOUT_SECONDS = 15
MAX_ATTEMPTS = 3


class _ListMeta(msgspec.Struct, rename="camel"):
    resource_version: str
    continue_token: str = msgspec.field(name="continue", default="")
    remaining_item_count: int | None = None


class _List(msgspec.Struct):
    metadata: _ListMeta
    items: list[msgspec.Raw] | None


class Page(NamedTuple):
    items: list[msgspec.Raw]  # each object's JSON
    resource_version: str  # of the whole list; a watch resumes from it
    remaining_count: int | None  # the number of objects on later pages, if the server reports it


def list_pages(client: Client, path: str, query: Query | None = None) -> Iterator[Page]:
    """Yield the pages of one consistent list. A ClusterError with status 410 means that the list must be restarted."""
    continue_token = ""
    while True:
        response = client.get_struct(
            path, {"limit": PAGE_SIZE, "continue": continue_token, **(query or {})}, _List, timeout=PAGE_TIMEOUT_SECONDS
        )
        yield Page(response.items or [], response.metadata.resource_version, response.metadata.remaining_item_count)
        if not (continue_token := response.metadata.continue_token):
            return


def fetch_resource_version(client: Client, path: str) -> str:
    """Return the server's current resourceVersion for the collection at `path`."""
    return client.get_struct(path, {"limit": 1}, _List, timeout=PROBE_TIMEOUT_SECONDS).metadata.resource_version


def count_items(client: Client, path: str) -> int:
    """Return the size of the collection at `path`, or a lower bound if the server does not report it."""
    response = client.get_struct(path, {"limit": 1}, _List, timeout=PROBE_TIMEOUT_SECONDS)
    return len(response.items or ()) + (response.metadata.remaining_item_count or 0)


def list_all_items(client: Client, path: str, query: Query | None = None) -> list[msgspec.Raw]:
    """Return all items of a small collection."""
    return convert_all_items(client, path, query, lambda item: item)


def convert_all_items[T](
    client: Client, path: str, query: Query | None, convert: Callable[[msgspec.Raw], T], from_cache: bool = False
) -> list[T]:
    """Return `convert(item)` for each item. An expired list is restarted, up to MAX_ATTEMPTS attempts in total.

    With `from_cache`, the API server's watch cache answers, which can lag behind etcd. It ignores the page size, so
    pages are read from etcd instead if its response fails or is cut off at the server's timeout.
    """
    if from_cache:
        try:
            cached_query = {**(query or {}), "resourceVersion": "0"}
            response = client.get_struct(path, cached_query, _List, timeout=PAGE_TIMEOUT_SECONDS)
        except ClusterError as error:
            if error.status in (401, 403):
                raise
        else:
            return list(map(convert, response.items or ()))

    def collect_items() -> list[T]:
        return [convert(item) for page in _prefetch_pages(list_pages(client, path, query)) for item in page.items]

    for _ in range(MAX_ATTEMPTS - 1):
        try:
            return collect_items()
        except ClusterError as error:
            if error.status != 410:
                raise
    return collect_items()


def _prefetch_pages(pages: Iterator[Page]) -> Iterator[Page]:
    """Request each page while the caller converts the previous one."""
    page = next(pages, None)
    with ThreadPoolExecutor(1) as pool:
        while page:
            next_page = pool.submit(next, pages, None)
            yield page
            page = next_page.result()
