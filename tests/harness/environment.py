"""The options of a test run, and the environment of the product's subprocesses."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ON_POSTGRESQL = os.environ.get("TEST_DATABASE") == "postgresql"
MINIMAL_CRDS = os.environ.get("TEST_CRDS") == "minimal"
NEW_RELEASE, OLD_RELEASE = "v0.19.2", "v0.10.6"
KUEUE_BIN = os.environ.get("KUEUE_BIN", "")
KUEUE_RELEASE = os.environ.get("KUEUE_RELEASE") or NEW_RELEASE
KUEUE_MANIFESTS = Path(os.environ.get("KUEUE_MANIFESTS") or ROOT.parent / "shared/kueue")
KUEUE_OPERATORS = Path(os.environ.get("KUEUE_OPERATORS") or ROOT.parent / "shared/operators")
IN_CI = os.environ.get("CI") == "true"
OPERATOR_TOKEN = "operator-token-for-tests"
SECRET_KEY = "only-for-tests-" + "0123456789" * 5


def is_product_variable(name: str) -> bool:
    return name.startswith(("KUEUEUI_", "KUBERNETES_")) or name in ("KUBECONFIG", "DATABASE_URL", "REDIS_URL")


def build_product_environment(home: Path, overrides: dict[str, object] | None = None) -> dict[str, str]:
    """Build the environment of a user with no kubeconfig. A None value in `overrides` unsets the variable."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not is_product_variable(name) and not name.startswith(("DJANGO_", "XDG_"))
    }
    defaults = {
        "HOME": home,
        "KUEUEUI_DATA_DIR": home / "data",
        "KUEUEUI_OPERATOR_TOKEN": OPERATOR_TOKEN,
        "PYTHONUNBUFFERED": 1,
    }
    return {name: str(value) for name, value in (inherited | defaults | (overrides or {})).items() if value is not None}
