"""Filesystem locations."""

import os
from pathlib import Path

import platformdirs


def get_data_directory() -> Path:
    return Path(os.environ.get("KUEUEUI_DATA_DIR") or platformdirs.user_data_dir("kueueui")).expanduser()
