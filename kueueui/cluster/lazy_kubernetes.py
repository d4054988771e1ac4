"""Shortens a command's startup by importing only the used parts of the kubernetes package."""

import sys
from importlib import import_module

_USED_MODULES = ("kubernetes.config.kube_config", "kubernetes.client.rest")


def import_kubernetes_lazily() -> None:
    """Import the package with its own imports deferred: its dynamic client, pydantic and OAuth take 0.25 s.

    The import mode is process-wide, so call this before any other thread can import.
    """
    if "kubernetes" in sys.modules:
        return
    previous_mode, previous_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(lambda importer, name, names: (importer or "").partition(".")[0] == "kubernetes")
    sys.set_lazy_imports("all")
    try:
        for name in _USED_MODULES:
            import_module(name)
    finally:
        sys.set_lazy_imports(previous_mode)
        sys.set_lazy_imports_filter(previous_filter)
