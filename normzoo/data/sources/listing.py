"""Lists folders without their litter, and reads the split from a name."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path

from ...errors import UserError

WHOLE = "."  # the name of a set that is not divided
PLAIN_NAMES = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")  # the earlier, the better
_IMAGES = (".jpg", ".jpeg", ".png", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
_DOCUMENTS = {"txt", "md", "pdf", "json", "xml", "yaml", "zip"}
_LITTER = {"__macosx", "__pycache__", "@eadir", "lost+found", "thumbs.db", "desktop.ini"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT = re.compile(r"(trainval|train|val|dev|test|eval)(?:ing|id|idation|uation)?(?:set|data|images|labels)?")

# macOS writes an accent with two code points, and most systems with one.
normal_name = partial(unicodedata.normalize, "NFC")


def _split_words(name: str) -> Iterator[tuple[int, str]]:
    for word in _WORD.finditer(name):
        if match := _SPLIT.fullmatch(word[0].lower()):
            yield word.start(), match[1].replace("dev", "val")


def split_word(name: str) -> str | None:
    """Returns the first word about splits in a name such as `trainset`, `val2017` or `seg_test`."""
    return next((word for _, word in _split_words(name)), None)


def is_test(split: str) -> bool:
    """Only a path's last part counts, as that is the name under which a run stores its split."""
    return split_word(split.rstrip("/").rpartition("/")[2]) == "test"


def role(name: str) -> str | None:
    """Returns train, val or test if the name says so. `train_val` and `bullet_train` do not."""
    words = list(_split_words(name))
    if len(words) != 1:
        return None
    start, word = words[0]
    return word if word in ("val", "test") or (word == "train" and not _WORD.search(name[:start])) else None


def training_name(names: Collection[str], given: str | None) -> str | None:
    """Returns the one name that is given, or else that stands for the training set."""
    if given:
        return given if given in names else None
    ranks = ([n for n in names if n.lower() == "train"], [n for n in names if n == WHOLE or role(n) == "train"])
    found = next(filter(None, ranks), [])
    return WHOLE if WHOLE in found else found[0] if len(found) == 1 else None


def without_prefix(names: list[str]) -> list[str]:
    """Turns `pets-train` and `pets-val` into `train` and `val`."""
    prefixes = {name[:start] for name in names for start, word in _split_words(name) if word == "train"}
    prefix = prefixes.pop() if len(prefixes) == 1 else ""
    return [name.removeprefix(prefix) for name in names]


def missing_numbers(names: Collection[str], beside: Iterable[str] = ()) -> list[int]:
    """Returns the numbers that a series such as `train-0`, `train-2` or `train-1-of-3` lacks.

    It may carry on the series of the names `beside` it.
    """
    numbers, count = _numbers(names), max(int(n) for name in names for n in [0, *re.findall(r"\d-of-(\d+)", name)])
    is_series = len({re.sub(r"\d+", "", name) for name in names}) == 1 and 0 < max(numbers, default=0) < 100_000
    if count:
        return sorted(set(range(1, count + 1) if count in numbers else range(count)) - numbers)
    if not is_series:  # dates or hashes
        return []
    first = min(numbers)
    is_cut = len(names) > 1 and 1 < first < 1000 and first - 1 not in _numbers(beside)
    return sorted(set(range(1 if is_cut else first, max(numbers))) - numbers)


def _numbers(names: Iterable[str]) -> set[int]:
    return {int(match[1]) for name in names if (match := re.search(r"(\d+)(-of-\d|\D*$)", name))}


def some(names: Iterable[object]) -> str:
    listed = list(map(str, names))
    return ", ".join(listed[:5]) + (", ..." if len(listed) > 5 else "")


def extension(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_IMAGES)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def refuse_dangling_link(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise UserError(
            f"{path} is a link to {path.readlink()}, which does not exist. Mount its disk, or mend or remove the link."
        )


def _is_lost_folder(link: os.DirEntry[str]) -> bool:
    """A dangling link counts as a folder, unless it is named like a file, so that listing it fails aloud."""
    return not (is_image_name(link.name) or extension(link.name) in _DOCUMENTS or Path(link.path).exists())


_Content = tuple[list[str], list[str], dict[str, "Folder"]]  # the images, the other files and the subfolders


class Folder:
    """A folder that is listed at most once, since it may hold a million files. Links are followed."""

    def __init__(self, path: Path, content: _Content | None = None) -> None:
        self.path = path
        if content is not None:
            self._content = content

    @cached_property
    def _content(self) -> _Content:
        refuse_dangling_link(self.path)
        images, others, folders = list[str](), list[str](), list[str]()
        try:
            with os.scandir(self.path) as found:
                for entry in found:
                    if is_litter(name := entry.name):
                        continue
                    if entry.is_dir() or (entry.is_symlink() and _is_lost_folder(entry)):
                        folders.append(name)
                    else:
                        (images if is_image_name(name) else others).append(name)
        except OSError as error:
            raise UserError(f"Cannot list the folder {self.path}: {error.strerror}.") from None
        for names in (images, others, folders):
            names.sort(key=normal_name)
        return images, others, {normal_name(name): Folder(self.path / name) for name in folders}

    @property
    def images(self) -> list[str]:
        return self._content[0]

    @property
    def other_files(self) -> list[Path]:
        return [self.path / name for name in self._content[1]]

    @property
    def folders(self) -> dict[str, "Folder"]:
        return self._content[2]

    def with_folders(self, folders: dict[str, "Folder"]) -> "Folder":
        """Returns it as if these were its subfolders."""
        return Folder(self.path, (*self._content[:2], folders))

    def peek(self) -> "Folder":
        """Returns it, or an empty one if it cannot be listed. That is reported if it turns out to be needed."""
        try:
            return Folder(self.path, self._content)
        except UserError:
            return Folder(self.path, ([], [], {}))

    def holds_images(self, levels: int = 2) -> bool:
        inside = self.peek()
        return bool(inside.images) or (levels > 1 and any(f.holds_images(levels - 1) for f in inside.folders.values()))

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.folders.values():
            yield from folder.walk()

    def all_images(self) -> list[str]:
        """Returns the relative path of every image under it, in order."""
        inner = [f"{f.path.name}/{name}" for f in self.folders.values() for name in f.all_images()]
        if self.images and inner:
            return sorted(self.images + inner, key=lambda path: normal_name(path).split("/"))
        return self.images or inner
