"""Reading text as people save it, and writing files that are never seen half written."""

import codecs
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from .errors import UserError


def user_path(text: str) -> Path:
    """An absolute path, with `~` and environment variables expanded."""
    return Path(os.path.abspath(os.path.expanduser(os.path.expandvars(text))))  # noqa: PTH100, PTH111


def cache_folder() -> Path:
    return platformdirs.user_cache_path("normzoo")


def read_text(path: Path, max_bytes: int) -> str:
    """UTF-8 or UTF-16 text, with or without a byte-order mark, or else Windows-1252."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise UserError(f"{path} is larger than the limit of {max_bytes // 1024} KiB.")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in raw[:2]:
        encodings = ["utf-16-be" if raw[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        with contextlib.suppress(UnicodeDecodeError):
            return raw.decode(encoding)
    raise UserError(f"{path} is not a text file; save it as UTF-8.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, whose file takes the place of `path` once it is safely on disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
