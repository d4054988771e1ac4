"""The endpoints that replay recorded jobs under a changed setup."""

from typing import Annotated

from django.http import HttpRequest
from ninja.params.functions import Query

from kueueui.accounts.permissions import get_scope
from kueueui.api.check import read_manifest_body, translate_check_errors
from kueueui.api.errors import ApiError, build_not_found_error
from kueueui.api.router import ApiRouter
from kueueui.records.replay import ReplayStatus
from kueueui.simulation.replay.period import InvalidPeriod
from kueueui.verdicts.replays import find_replay, submit_replay

router = ApiRouter(tags=["Queues"])


@router.register_endpoint(
    "POST", "/replays", ReplayStatus, body={"application/yaml": str, "application/json": dict}, errors=[403, 413]
)
def create_replay(
    request: HttpRequest,
    period: Annotated[str, Query(description="How far back to replay, such as 12h or 7d.")] = "7d",
    namespace: Annotated[str, Query(description="The default for objects without a namespace.")] = "default",
) -> ReplayStatus:
    """Replay the recorded jobs under a changed setup

    The body has the changed queues, cohorts, flavors and classes, or is empty. The replay runs in the background: get
    it by its `id` until its `state` is `succeeded` or `failed`. It needs cluster-wide access.
    """
    try:
        with translate_check_errors():
            return submit_replay(get_scope(request), read_manifest_body(request), period, namespace or "default")
    except InvalidPeriod as error:
        raise ApiError(400, "bad_request", str(error)) from None


@router.register_endpoint("GET", "/replays/{id}", ReplayStatus, errors=[404])
def get_replay(request: HttpRequest, id: int) -> ReplayStatus:
    """Get a replay's progress or result"""
    if replay := find_replay(get_scope(request), id):
        return replay
    raise build_not_found_error("replay")
