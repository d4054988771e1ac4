"""The product's settings, isolated from the developer's own cluster, database and data directory."""

import atexit
import os
import shutil
import tempfile

from tests.harness.environment import ON_POSTGRESQL, OPERATOR_TOKEN, SECRET_KEY, is_product_variable

_temporary_directory = tempfile.mkdtemp(prefix="kueueui-tests-")
atexit.register(shutil.rmtree, _temporary_directory, ignore_errors=True)

for _name in list(filter(is_product_variable, os.environ)):
    del os.environ[_name]
os.environ |= {
    "KUBECONFIG": f"{_temporary_directory}/no-kubeconfig",
    "KUEUEUI_DATA_DIR": _temporary_directory,
    "KUEUEUI_SECRET_KEY": SECRET_KEY,
    "KUEUEUI_OPERATOR_TOKEN": OPERATOR_TOKEN,
    # Playwright keeps an event loop in the main thread, which Django would treat as an async context.
    "DJANGO_ALLOW_ASYNC_UNSAFE": "true",
}
if ON_POSTGRESQL:
    # conftest.py fills in the port once the server runs.
    os.environ["DATABASE_URL"] = "postgres://kueueui@127.0.0.1:1/kueueui"

from kueueui.settings import *  # noqa: E402, F403

os.environ.pop("DATABASE_URL", None)

# Look static files up per request. Otherwise each test client would scan all of them when it loads the middleware.
WHITENOISE_AUTOREFRESH = True
