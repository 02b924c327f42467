"""Fetches, checks and unpacks a data set's archive."""

import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from rich.progress import DownloadColumn, Progress

from ..config.schema import DataConfig
from ..errors import UserError
from ..files import replacing
from ..terminal import console, say

TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str
    folder: str  # what it unpacks to
    contents: str  # for the message that says what to put there

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


def obtain(archive: Archive, root: Path, config: DataConfig) -> Path:
    """Unpacks the archive under `root`, after downloading it unless it lies there. Returns its folder."""
    file, folder = root / archive.file_name, root / archive.folder
    url = f"{config.mirror.rstrip('/')}/{archive.file_name}" if config.mirror else archive.url
    try:
        if not file.exists() and not config.download:
            raise OSError("data.download is off")
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{archive.file_name}.lock"):  # trials that start together fetch it once
            if not folder.exists():
                if file.exists():
                    _check(file, archive, str(file))
                else:
                    _download(url, file, archive)
                _unpack(file, folder)
    except (OSError, ValueError, http.client.HTTPException, tarfile.TarError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{config.name} is not in {root}, and could not be put there: {error}.\n"
            f"Download {archive.url} and save it as {file}, or put its files ({archive.contents}) in {folder}.\n"
            "If you have them elsewhere, set data.root or NORMZOO_DATA to that place."
        ) from None
    return folder


def _check(file: Path, archive: Archive, source: str) -> None:
    with file.open("rb") as stream:
        found = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if found != archive.md5:
        raise ValueError(f"{source} has the md5 checksum {found}, not the publisher's {archive.md5}")


def _download(url: str, file: Path, archive: Archive) -> None:
    say(f"Downloading {url} to {file}")
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with (
        replacing(file) as partial,
        urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        Progress(*columns, console=console, disable=not console.is_terminal) as progress,
    ):
        total = int(response.headers.get("Content-Length", 0))
        task, tenths = progress.add_task("", total=total or None), 0
        with partial.open("wb") as stream:
            while chunk := response.read(_CHUNK_BYTES):
                stream.write(chunk)
                progress.advance(task, len(chunk))
                if total and not console.is_terminal and 10 * stream.tell() // total > tenths:
                    tenths = 10 * stream.tell() // total
                    say(f"  {10 * tenths}% of {total / 1e6:.0f} MB")
        _check(partial, archive, url)


def _unpack(file: Path, folder: Path) -> None:
    say(f"Unpacking {file}")
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder.parent) as scratch:
        if file.suffix == ".zip":
            shutil.unpack_archive(file, scratch)
        else:
            with tarfile.open(file) as tar:
                # Early releases of Python 3.11 lack the filter; the checksum vouches for the archive.
                tar.extraction_filter = getattr(tarfile, "data_filter", None)
                tar.extractall(scratch)
        (Path(scratch) / folder.name).rename(folder)
