"""The endpoint that checks a manifest before it is submitted."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from django.http import HttpRequest
from ninja.params.functions import Query

from kueueui.accounts.permissions import get_scope
from kueueui.api.errors import ApiError
from kueueui.api.router import ApiRouter
from kueueui.records.check_result import CheckResult
from kueueui.verdicts.check import MAX_MANIFEST_BYTES, InputError, OutOfScope, check_manifest
from kueueui.verdicts.simulation_limits import SimulationRefused

router = ApiRouter(tags=["Jobs"])


@router.register_endpoint(
    "POST", "/check", CheckResult, body={"application/yaml": str, "application/json": dict}, errors=[403, 413]
)
def check(  # the function name is the published operation id
    request: HttpRequest,
    namespace: Annotated[str, Query(description="The default for objects without a namespace.")] = "default",
) -> CheckResult:
    """Check a manifest before submitting it

    The body is what you would give to `kubectl apply`, as YAML or JSON. Jobs are judged in order, and queues or classes
    among them count as applied. Nothing is created or stored.
    """
    with translate_check_errors():
        return check_manifest(read_manifest_body(request), get_scope(request), namespace or "default")


def read_manifest_body(request: HttpRequest) -> bytes:
    manifest = request.read(MAX_MANIFEST_BYTES + 1)
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise ApiError(413, "too_large", f"The manifest exceeds the limit of {MAX_MANIFEST_BYTES // 2**20} MiB.")
    return manifest


@contextmanager
def translate_check_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ApiError(400, "bad_manifest", str(error)) from None
    except SimulationRefused as error:
        raise ApiError(429, "too_many_simulations", str(error)) from None
    except OutOfScope as error:
        raise ApiError(403, "forbidden", str(error)) from None
