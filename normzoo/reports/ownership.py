"""Writes a report's files over an earlier report's, and never over anything else."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..errors import UserError
from ..files import write_bytes, write_text
from ..runs.migrations import REPORT_FILE_START

_PAGE_MARK = "\n<title>normzoo: "
_LISTING = re.compile(r'<meta name="normzoo-files" content="([0-9a-f ]*)">')


def _hash(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:16]


def write_report_files(page: Path, html: str, beside: Mapping[Path, str | bytes], lacking: Iterable[Path] = ()) -> None:
    """Writes the page, with the hashes of the files `beside` it. If a file is not a report's, it only raises.

    It removes the earlier report's files among those that this one is `lacking`, as they would pass for its own.
    """
    earlier = page.read_text("utf-8", errors="replace") if page.exists() else ""
    listing, is_report = _LISTING.search(earlier), _PAGE_MARK in earlier

    def is_ours(path: Path, new: str | bytes) -> bool:
        old = path.read_text("utf-8", errors="replace") if isinstance(new, str) else path.read_bytes()
        if old == new or (listing and _hash(old) in listing[1].split()):
            return True
        return is_report and not listing and isinstance(old, str) and bool(REPORT_FILE_START.match(old))

    others = [page] * bool(earlier and not is_report)
    others += [path for path, content in beside.items() if path.exists() and not is_ours(path, content)]
    if others:
        raise UserError(
            f"The report would overwrite {', '.join(map(str, others))}, which normzoo did not write, or which has been "
            "edited since. Move that away, or give `normzoo report` another --out."
        )
    page.parent.mkdir(parents=True, exist_ok=True)
    for path, content in beside.items():
        write_bytes(path, content.encode() if isinstance(content, str) else content)
    for path in lacking if listing else ():
        if path.is_file() and is_ours(path, b""):
            path.unlink()
    hashes = " ".join(map(_hash, beside.values()))
    write_text(page, html.replace(_PAGE_MARK, f'\n<meta name="normzoo-files" content="{hashes}">{_PAGE_MARK}', 1))
