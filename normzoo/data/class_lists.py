"""Which classes a run keeps."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..files import read_text, user_path
from ..names import suggest
from .sources.listing import normal_name

NAMED_LISTS = {"imagenet100-cmc": Path(__file__).with_name("imagenet100-cmc.txt")}
_MAX_BYTES = 4 << 20
_ID_THEN_NAME = re.compile(r"\s*[,;:\t]|\s")
_ID = re.compile(r"[A-Za-z]+\d+")
_NUMBERED = re.compile(r"\d+\s*[,;:\t]\s*(?!\s|\d+\b)(.+)")
_HEADERS = {"class", "classes", "classname", "label", "labels", "name", "id", "index", "wnid", "synset", "description"}


def read_class_list(name: str) -> list[str]:
    """Returns the entries of a named list, a text file or a JSON file, without comments and blank lines."""
    path = NAMED_LISTS.get(name.lower()) or user_path(name)
    if not path.is_file():
        raise UserError(
            f"data.classes: there is no file {path}. It takes a count, a list in brackets, a class-list file "
            f"or one of: {', '.join(NAMED_LISTS)}."
        )
    text = read_text(path, _MAX_BYTES).rstrip("\x1a")
    if path.suffix.lower() == ".json" or re.match(r'\s*[\[{]\s*["\[]', text):
        try:
            entries = _json_entries(json.loads(text, object_pairs_hook=_without_repeated_keys))
        except (ValueError, RecursionError) as error:
            raise UserError(f"Cannot read the class index {path}: {error}.") from None
    else:
        lines = [re.sub(r"(^|\s)#.*", "", line) for line in text.splitlines()]
        entries = [line.strip() for line in lines if line.strip(" \t\xa0,;") not in ("", "sep=")]
    if not entries:
        raise UserError(f"The class list {path} is empty.")
    return entries


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} stands twice")
    return dict(pairs)


def _json_entries(index: Any) -> list[str]:
    """Reads a list of classes, or a mapping from or to them, as the lines of a text list."""
    if isinstance(index, dict):
        if wrappers := [
            key for key in ("id2label", "classes", "labels", "names") if type(index.get(key)) in (list, dict)
        ]:
            return _json_entries(index[wrappers[0]])
        return [_json_entry(key.strip(), value) for key, value in index.items()]
    if isinstance(index, list):
        return [_json_name(item) for item in index]
    raise ValueError("it holds neither a list nor a mapping")


def _json_entry(key: str, value: Any) -> str:
    if not key.isdecimal() or isinstance(value, int | float):  # {"n01440764": "tench"}, {"cat": 0}
        return key
    name = _json_name(value)
    # In {"21": "fire lily"} either may be the class, and only the data set can tell.
    return name if name.isdecimal() else f"{key}: {name}"


def _json_name(item: Any) -> str:
    name = item[0] if isinstance(item, list) and item else item  # ["n01440764", "tench"]
    if not isinstance(name, str | int):
        raise ValueError(f"{json.dumps(item)[:60]} is no class name")
    return str(name).strip()


def choose_classes(
    available: list[str], choice: int | str | list[str] | None, seed: int | None, key: str = "data.classes"
) -> list[int]:
    """Returns the labels to keep, in the data set's order whatever the list's."""
    if choice is None:
        return list(range(len(available)))
    if isinstance(choice, int):
        if choice > len(available):
            raise UserError(f"{key}={choice}, but the data set has {len(available)} classes.")
        order = np.arange(len(available)) if seed is None else stable_generator(seed).permutation(len(available))
        return sorted(order[:choice].tolist())

    label_of = {name: label for label, name in enumerate(available)}
    chosen: set[int] = set()
    for name in _listed_classes(read_class_list(choice) if isinstance(choice, str) else choice, label_of, key):
        label = label_of[name]
        if label in chosen:
            raise UserError(f"{key} names the class {available[label]!r} twice.")
        chosen.add(label)
    return sorted(chosen)


def stable_generator(*seeds: int) -> np.random.RandomState:
    """Returns a random stream that, unlike a Generator's, is the same in every release of numpy."""
    return np.random.RandomState([part for seed in seeds for part in divmod(seed, 2**32)])


def _listed_classes(entries: list[str], classes: dict[str, int], key: str) -> list[str]:
    """Returns each entry's class without its description. If one entry names several classes, all its words are."""
    entries = [normal_name(entry) for entry in entries]
    if len(entries) > 1 and _is_header(entries[0], classes):
        entries = entries[1:]
    parsed = [_split_entry(entry, classes, key) for entry in entries]
    # An id that is misspelt, or absent from the data, must not pass for a description.
    if not any(field in classes or _is_like_id(field, name) for name, fields in parsed for field in fields):
        return [name for name, _ in parsed]
    names = [name for first, fields in parsed for name in (first, *fields)]
    if unknown := [name for name in names if name not in classes]:
        raise UserError(
            f"{key} has several classes on a line, and {unknown[0]!r} is no class of the data set. "
            f"If it is a description, put # before it.{suggest(unknown[0], classes)}"
        )
    return names


def _is_header(entry: str, classes: dict[str, int]) -> bool:
    fields = _fields(entry)
    has_column_name = any(re.sub(r"[ _]", "", field.lower()) in _HEADERS for field in fields)
    return has_column_name and not _leading_class(entry, classes) and not any(field in classes for field in fields)


def _fields(text: str) -> list[str]:
    return [name for field in re.split(r"[,;\t]", text) if (name := field.strip().strip("\"'"))]


def _is_like_id(text: str, name: str) -> bool:
    """Returns whether the two are spelt alike, as n01443537 and n01440764 are."""
    return bool(re.search(r"\d", name)) and re.sub(r"\d+", "0", text) == re.sub(r"\d+", "0", name)


def _split_entry(entry: str, classes: dict[str, int], key: str) -> tuple[str, list[str]]:
    """Returns the entry's class, and the fields that follow it. The line's number may stand before the class."""
    numbered = _NUMBERED.fullmatch(entry)
    found = _leading_class(entry, classes) or (numbered and _leading_class(numbered[1], classes))
    ids = [field for field in _fields(entry) if field in classes and _ID.fullmatch(field)]
    if not found and len(ids) == 1 and not _is_like_id(_fields(entry)[0], ids[0]):  # the description comes first
        return ids[0], []
    if not found:
        raise UserError(f"{key} names {entry!r}, which is no class of the data set.{suggest(entry, classes)}")
    name, rest = found
    if rest.lstrip().startswith(":"):
        if (other := rest.lstrip(": \t")) in classes and other != name:
            raise UserError(f"{key} has the entry {entry!r}, where either side could be the class. List names alone.")
        return name, []
    fields = _fields(rest)
    words = " ".join(fields).split()
    if all(word in classes or _is_like_id(word, name) for word in words) and any(f not in classes for f in fields):
        fields = words
    return name, [field for field in fields if field != name]


def _leading_class(entry: str, classes: dict[str, int]) -> tuple[str, str] | None:
    """Returns the longest class that the entry begins with, and the rest."""
    ends = [len(entry), *reversed([match.start() for match in _ID_THEN_NAME.finditer(entry)])]
    for end in ends:
        name = entry[:end].strip("\"'")
        # "tiger shark" is not the class "tiger": after a mere space, only an id may be described.
        is_whole = end == len(entry) or entry[end:].lstrip(" ").startswith(tuple(",;:\t")) or re.search(r"\d", name)
        if name in classes and is_whole:
            return name, entry[end:]
    return None
