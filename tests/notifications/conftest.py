import pytest

from tests.builders import NOW
from tests.harness.receivers import MailServer, WebhookReceiver
from tests.notifications.environment import NotifyEnvironment


@pytest.fixture
def webhook():
    with WebhookReceiver() as receiver:
        yield receiver


@pytest.fixture
def mail_server():
    with MailServer() as server:
        yield server


@pytest.fixture
def env(db, settings, time_machine, webhook):
    settings.KUEUEUI_LINK_URL = "https://why.example.org"
    time_machine.move_to(NOW, tick=False)
    return NotifyEnvironment(settings, time_machine, webhook)
