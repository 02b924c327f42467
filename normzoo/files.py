"""Reading text as people save it, and writing files that are never seen half written."""

import contextlib
import json
import logging
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs
from bs4 import UnicodeDammit

from .errors import UserError

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # it warns of bad bytes even in an empty file


def user_path(text: str) -> Path:
    """Returns an absolute path, with `~` and environment variables expanded."""
    return Path(os.path.abspath(os.path.expanduser(os.path.expandvars(text))))  # noqa: PTH100, PTH111


def cache_folder() -> Path:
    return platformdirs.user_cache_path("normzoo")


def read_text(path: Path, max_bytes: int) -> str:
    """Reads UTF-8 or UTF-16 text, with or without a byte-order mark, or else Windows-1252."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise UserError(f"{path} is larger than the limit of {max_bytes // 1024} KiB.")
    # The candidates are tried in order. Statistical detectors take short files with one accent for Chinese.
    decoded = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), "cp1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text or (text and decoded.contains_replacement_characters):
        raise UserError(f"{path} is not a text file; save it as UTF-8.")
    return text


@contextlib.contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Adds the file's name to the error of a failed write, which does not give it."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) if error.errno else error from None


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary path, whose file then takes the place of `path`. A durable one survives a power cut."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with naming_file(path):
            yield partial
            if durable:
                flush_to_disk(partial)
            partial.replace(path)
            if durable:
                flush_to_disk(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Flushes a file's content, or a folder's names."""
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():  # not every system can
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    write_bytes(path, text.encode(), durable)


def write_bytes(path: Path, content: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as partial:
        partial.write_bytes(content)
