"""Finds the files beside a set of images that no reader takes, but that may give its labels or splits."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from .listing import extension, split_word
from .table_rows import ABSENT, ImageIndex

_TEXTS = ("txt", "lst", "csv", "tsv", "json", "jsonl")
_ARRAYS = ("mat", "npy", "npz", "pkl", "xls", "xlsx", "parquet")
_HARMLESS = re.compile(r"licen[cs]e|readme|credits|submission|md5|sha\d|checksum")
_HEAD_BYTES = 1 << 16


def find_side_file(paths: Iterable[Path], index: Callable[[], ImageIndex], labels_too: bool) -> Path | None:
    """Returns the first that is named after splits, or that names the images and, unless `labels_too`, a split."""
    for path in paths:
        kind, name = extension(path.name), path.stem.lower()
        if kind not in (*_TEXTS, *_ARRAYS) or _HARMLESS.search(name) or not path.is_file():
            continue
        if split_word(path.stem) or re.search(r"split|fold(?!er)|setid", name):
            return path
        if kind in _ARRAYS:
            if labels_too and re.search("label|anno", name):
                return path
            continue
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES).replace(b"\0", b"").decode(errors="replace")
        # Short numbers are row numbers or labels, even if images are called 1.png and 2.png.
        words = [word for word in set(re.split(r"[\s\"',;|:]+", head)) if word and not re.fullmatch(r"\d{1,3}", word)]
        if (labels_too or any(map(split_word, words))) and (index().find(words) != ABSENT).any():
            return path
    return None
