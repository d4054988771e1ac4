import pytest

from tests.accounts.clients import create_operator_client, create_scoped_client
from tests.builders import NOW
from tests.web.helpers import TEAM_TENANTS


@pytest.fixture(autouse=True)
def clock(time_machine):
    time_machine.move_to(NOW, tick=False)
    return time_machine


@pytest.fixture
def admin(db, clock):
    return create_operator_client()


@pytest.fixture
def submitter(db):
    return create_scoped_client(TEAM_TENANTS)
