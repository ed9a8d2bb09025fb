"""Writes compressed files. `io/compression.py` reads them."""

import bz2
import gzip
import lzma
import sys
from importlib import import_module
from pathlib import Path
from typing import IO, Any, cast

from nce_lm.base.errors import ConfigError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")

# Both are below their library's default, which trades some size for speed.
_GZIP_LEVEL = 3
_XZ_PRESET = 1


def open_compressed(path: Path, suffix: str) -> IO[bytes]:
    """Open a file for writing, compressed as a suffix such as ".gz" says, or else uncompressed.

    The suffix is given separately, because `path` may be a temporary file that is renamed later.
    """
    match suffix.lower():
        case ".zip" | ".7z" | ".lz4":
            raise ConfigError(f"cannot write {suffix}. Use .gz, .bz2, .xz or .zst.")
        case ".gz":  # With no time in its header, the same text always gives the same bytes.
            return cast(IO[bytes], gzip.GzipFile(path, "wb", compresslevel=_GZIP_LEVEL, mtime=0))
        case ".bz2":
            return bz2.open(path, "wb")
        case ".xz":
            return lzma.open(path, "wb", preset=_XZ_PRESET)
        case ".zst" | ".zstd":
            return cast(IO[bytes], import_zstd().open(path, "wb"))
    return path.open("wb")


def import_zstd() -> Any:
    """Import and return the zstd module, which is in the standard library from Python 3.14."""
    return import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
