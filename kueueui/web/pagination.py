"""Pagination for pages that have several lists."""

from collections.abc import Sequence
from typing import Any

from django.core.paginator import Page, Paginator
from django.http import HttpRequest


class ParameterPage(Page):  # type: ignore[type-arg]
    """A Page whose number is in the query parameter `parameter`."""

    def __init__(self, request: HttpRequest, parameter: str, items: Sequence[Any], page_size: int) -> None:
        page = Paginator(items, page_size).get_page(request.GET.get(parameter))
        super().__init__(page.object_list, page.number, page.paginator)

        def build_query(number: int) -> str:
            query = request.GET.copy()
            query[parameter] = str(number)
            return f"?{query.urlencode()}"

        self.previous_query, self.next_query = build_query(page.number - 1), build_query(page.number + 1)
