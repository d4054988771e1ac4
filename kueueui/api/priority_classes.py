"""The endpoint that lists priority classes and their usage."""

from django.http import HttpRequest

from kueueui.accounts.permissions import get_scope
from kueueui.api.pagination import Page
from kueueui.api.router import ApiRouter
from kueueui.verdicts.queries.priority_classes import ClassUse, list_class_usage

router = ApiRouter(tags=["Cluster"])


@router.register_endpoint("GET", "/priority-classes", Page[ClassUse])
def list_priority_classes(request: HttpRequest) -> Page[ClassUse]:
    """List priority classes of both kinds

    Names that jobs give but that do not exist come first, with no `value`.
    """
    return Page(list_class_usage(get_scope(request)))
