"""Every setting comes from the environment. docs/configuration.md lists them."""

from kueueui.settings.application import *  # noqa: F403
from kueueui.settings.base import *  # noqa: F403
from kueueui.settings.database import *  # noqa: F403
from kueueui.settings.logs import *  # noqa: F403
from kueueui.settings.security import *  # noqa: F403
