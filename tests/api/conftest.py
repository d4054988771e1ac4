import pytest

from tests.accounts.clients import create_operator_client
from tests.api.tenants import build_tenant_snapshot
from tests.stored import store_snapshot


@pytest.fixture
def writer(db):
    return store_snapshot(build_tenant_snapshot())


@pytest.fixture
def operator(writer):
    return create_operator_client()
