"""Lists folders without their litter, and reads the split from a name."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...errors import UserError

VAL_NAMES = ("val", "valid", "validation", "test")
_EXTENSIONS = {"jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "ppm", "pgm"}
_DOCUMENTS = {"txt", "md", "pdf", "json", "xml", "yaml", "zip"}
_LITTER = ("__macosx", "__pycache__", "@eadir", "lost+found", "thumbs.db", "desktop.ini")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT = re.compile(r"(train|val|test|eval)(?:ing|id|idation|uation)?(?:set|data|images|labels)?")


def normal_name(name: str) -> str:
    """Returns one spelling of a name: macOS writes an accent with two code points, and most systems with one."""
    return unicodedata.normalize("NFC", name)


def split_word(name: str, first_word_only: bool = False) -> str | None:
    """Returns train, val, test or eval for a name such as `trainset`, `val2017` or `seg_test`."""
    words = _WORD.findall(name)[: 1 if first_word_only else None]
    return next((match[1] for word in words if (match := _SPLIT.fullmatch(word.lower()))), None)


def sorted_classes(names: Iterable[str]) -> list[str]:
    """Sorts the distinct labels of a table or of shards; by value if all are whole numbers."""
    classes = sorted(set(names))
    return sorted(classes, key=int) if all(name.isdecimal() for name in classes) else classes


def extension(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def is_image_name(name: str) -> bool:
    return extension(name) in _EXTENSIONS


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def entries(folder: Path) -> list[os.DirEntry[str]]:
    refuse_dangling_link(folder)
    try:
        with os.scandir(folder) as found:
            visible = [entry for entry in found if not is_litter(entry.name)]
    except OSError as error:
        raise UserError(f"Cannot list the folder {folder}: {error.strerror}.") from None
    return sorted(visible, key=lambda entry: normal_name(entry.name))


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Returns true for a dangling link too, unless it is named like a file, so that listing it fails aloud."""
    if not entry.is_symlink() or Path(entry.path).exists():
        return entry.is_dir()
    return not is_image_name(entry.name) and extension(entry.name) not in _DOCUMENTS


def refuse_dangling_link(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise UserError(
            f"{path} is a link to {path.readlink()}, which does not exist. Mount its disk, or mend or remove the link."
        )


def subfolders(folder: Path) -> dict[str, Path]:
    return {normal_name(entry.name): Path(entry.path) for entry in entries(folder) if is_folder(entry)}


def loose_images(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if is_image_name(entry.name) and not entry.is_dir()]


def walk(folder: Path, prefix: str = "") -> Iterator[str]:
    """Yields the relative path of every file under the folder, in order. Follows links."""
    for entry in entries(folder):
        if is_folder(entry):
            yield from walk(Path(entry.path), f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name


def image_files(folder: Path, prefix: str, passed_over: Counter[str]) -> Iterator[str]:
    """Yields the images under the folder, and counts the other files by extension."""
    for name in walk(folder, prefix):
        if is_image_name(name):
            yield name
        elif not name.endswith("_boxes.txt"):  # Tiny ImageNet's
            passed_over[extension(name.rpartition("/")[2])] += 1
