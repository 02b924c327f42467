"""Which classes a run keeps."""

import re
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..files import read_text, user_path
from ..models.names import suggest
from .sources.folders import normal_name

NAMED_LISTS = {"imagenet100-cmc": Path(__file__).with_name("imagenet100-cmc.txt")}
_MAX_BYTES = 4 << 20
_ID_THEN_NAME = re.compile(r"\s*[,;:\t]|\s")


def read_class_list(name: str) -> list[str]:
    """The lines of a named list or a file, without comments and blank lines."""
    path = NAMED_LISTS.get(name.lower()) or user_path(name)
    if not path.is_file():
        raise UserError(
            f"data.classes: there is no file {path}. It takes a count, a list in brackets, a class-list file "
            f"or one of: {', '.join(NAMED_LISTS)}."
        )
    lines = [re.sub(r"(^|\s)#.*", "", line) for line in read_text(path, _MAX_BYTES).splitlines()]
    entries = [line.strip() for line in lines if line.strip(" \t\xa0,;")]
    if not entries:
        raise UserError(f"The class list {path} is empty.")
    return entries


def choose_classes(
    available: list[str], choice: int | str | list[str] | None, seed: int | None, key: str = "data.classes"
) -> list[int]:
    """The labels to keep, in the data set's order whatever the list's."""
    if choice is None:
        return list(range(len(available)))
    if isinstance(choice, int):
        if choice > len(available):
            raise UserError(f"{key}={choice}, but the data set has {len(available)} classes.")
        order = np.arange(len(available)) if seed is None else stable_generator(seed).permutation(len(available))
        return sorted(order[:choice].tolist())

    label_of = {name: label for label, name in enumerate(available)}
    chosen: set[int] = set()
    for entry in read_class_list(choice) if isinstance(choice, str) else choice:
        label = label_of[_class_named(normal_name(entry), label_of, key)]
        if label in chosen:
            raise UserError(f"{key} names the class {available[label]!r} twice.")
        chosen.add(label)
    return sorted(chosen)


def stable_generator(*seeds: int) -> np.random.RandomState:
    """numpy promises that this stream, unlike a Generator's, is the same in every release."""
    return np.random.RandomState([part for seed in seeds for part in divmod(seed, 2**32)])


def _class_named(entry: str, classes: dict[str, int], key: str) -> str:
    """An entry is a class, or a class followed by a description."""
    ends = [len(entry), *reversed([match.start() for match in _ID_THEN_NAME.finditer(entry)])]
    for end in ends:
        name = entry[:end].strip("\"'")
        # "tiger shark" is not the class "tiger": after a mere space, only an id may be described.
        is_whole = end == len(entry) or entry[end:].lstrip(" ")[0] in ",;:\t" or re.search(r"\d", name)
        if name in classes and is_whole:
            return name
    raise UserError(f"{key} names {entry!r}, which is no class of the data set.{suggest(entry, classes)}")
