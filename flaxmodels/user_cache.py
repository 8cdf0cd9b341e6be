"""The folder for what is kept between processes, and can be deleted at any time."""

import os
from pathlib import Path


def user_cache() -> Path:
    """Returns the folder, which may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flaxmodels"
