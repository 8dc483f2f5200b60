"""Where graphs and plans are cached on disk, and how a file is written there."""

import gzip
import os
import tempfile
import warnings
from pathlib import Path


def cache_folder() -> Path:
    if own := os.environ.get("MESHPLAN_CACHE_DIR"):
        return Path(own)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshplan"


def write_cached(path: Path, content: bytes, what: str) -> None:
    """Gzips to a file that appears whole, since others may be reading. A failure only warns."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, path.name).write_bytes(gzip.compress(content, compresslevel=1))
            Path(scratch, path.name).replace(path)
    except OSError as error:
        warnings.warn(
            f"The {what} was not cached ({error}). Set MESHPLAN_CACHE_DIR to a writable folder.",
            stacklevel=3,
        )
