"""Chooses the training and validation splits among those that a reader found, and checks them."""

import contextlib
import unicodedata
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config.schema import DataConfig
from ..errors import UserError
from ..terminal import say
from .class_lists import choose_classes
from .images import EncodedImages, FileImages, Labelled, NoLabelsError, Source, Split
from .sources.folders import read_folder
from .sources.listing import PLAIN_NAMES, WHOLE, role, some, training_name

# What tools and people write for "no label". `na` and `none` may well be classes.
_NO_LABEL = {"", "-1", "-1.0", "NA", "None", "?", "-", "--", "\\N"}
_NO_LABEL_IN_ANY_CASE = {"n/a", "#n/a", "n.a.", "<na>", "nan", "null", "#ref!", "#value!"}


class Chosen(NamedTuple):
    classes: list[str]
    train: Split
    val: Split | None  # None where a part of the training images is to be held out
    val_name: str
    missing_files: list[str]


def choose_splits(source: Source, config: DataConfig) -> Chosen:
    """Returns the images of the classes that the config keeps, numbered alike in both splits."""
    given = None if config.train_split == source.within else config.train_split
    train_name = training_name(source.splits, _find(source, given) or given)
    if train_name is None:
        several = sum(role(name) == "train" for name in source.splits) > 1 and not given
        fault = "There are several training sets" if several else f"No split is called {given or 'train'}"
        raise UserError(f"{fault} in {_describe(source)}. Name the one to train on with data.train_split.")
    train = source.splits[train_name]()
    classes = [train.classes[label] for label in choose_classes(train.classes, config.classes, config.class_seed)]
    if empty := [train.empty_folders[name] for name in classes if name in train.empty_folders]:
        raise UserError(f"The class folder {empty[0]} holds no images. Fill or remove it, or set data.classes.")
    is_listed = isinstance(config.classes, str | list)  # a list settles what is a class
    if train.is_typed and not is_listed:
        _check_labels(train)

    val: Labelled | None
    if config.val_split:
        val_name, val = Path(config.val_split).name, _named_split(source, config.val_split, config)()
        if not _has_labels(val):
            raise UserError(f"data.val_split: {config.val_split} has no labels.")
    else:
        val_name, val = _default_validation(source, train_name, train, config)
    if val is None:
        return Chosen(classes, _relabel(train, classes), None, "holdout", list(train.missing_files))
    if (strangers := [name for name in _present(val) if name not in train.classes]) and not is_listed:
        raise UserError(
            f"{_example(val, strangers[0])} has the label {strangers[0]!r}, which the training set lacks. "
            "Mend that, or list the classes to keep in data.classes."
        )
    if val is not train:
        _check_no_file_is_in_both(train.split, val.split, val_name)
    return Chosen(
        classes, _relabel(train, classes), _relabel(val, classes), val_name, train.missing_files + val.missing_files
    )


def _describe(source: Source) -> str:
    return f"{source.root}, whose splits are {some(repr(name) for name in source.splits)}"


def _splits_for(word: str | None, names: Iterable[str], is_plain: bool) -> list[str]:
    """Returns those that may serve in this role, the best first.

    Beside a plain `train`, `test_ood` is not the test set. Beside `train2017`, `test2017` is.
    """
    alike = [name for name in names if role(name) == word]
    plain = [name for each in PLAIN_NAMES for name in alike if name.lower() == each]
    return plain or (alike if len(alike) == 1 and not is_plain else [])


def _find(source: Source, name: str | None) -> str | None:
    """Returns the split of that name, in any case. A plain name stands for its role, as `val` does for `valid`."""
    if name is None or name in source.splits:
        return name
    found = [each for each in source.splits if each.lower() == name.lower()]
    if not found and name in PLAIN_NAMES:
        is_plain = any(each.lower() in ("train", WHOLE) for each in source.splits)
        found = _splits_for(role(name), source.splits, is_plain)
    return found[0] if len(found) == 1 else None


def _named_split(source: Source, name: str, config: DataConfig) -> Callable[[], Labelled]:
    if (found := _find(source, name)) is not None:
        return source.splits[found]
    if (folder := source.root / Path(name).expanduser()).is_dir():
        return partial(read_folder, folder, config)
    raise UserError(f"data.val_split: {name!r} is no folder, and no labelled split in {_describe(source)}.")


def _default_validation(
    source: Source, train_name: str, train: Labelled, config: DataConfig
) -> tuple[str, Labelled | None]:
    """Returns the first labelled split that is named like a validation set, or else like a test set."""
    others = [name for name in source.splits if name != train_name]
    is_plain = train_name.lower() == "train" or (source.is_typed and train_name == WHOLE)
    candidates = {word: _splits_for(word, others, is_plain)[:1] for word in ("val", "test")}
    unknown = [name for name in others if name not in candidates["val"] + candidates["test"]]
    if source.is_typed:  # a slip would drop rows from any split
        unknown = [] if config.train_split and (config.holdout or candidates["val"]) else unknown
    else:  # only one that may be meant for validation matters
        unknown = [] if config.holdout or candidates["val"] else [name for name in unknown if role(name) != "train"]
    if unknown := [name for name in unknown if source.is_typed or _read_if_usable(source, name, train)]:
        raise UserError(
            f"The split {unknown[0]!r} is not understood in {_describe(source)}. Name the one to validate on with "
            f"data.val_split, or set data.holdout{' and data.train_split' * source.is_typed}; the rest are left out."
        )
    if config.holdout:
        return "holdout", None
    for name in candidates["val"]:
        if _has_labels(val := source.splits[name]()):
            return name, val
    for name in candidates["test"]:
        if test := _read_if_usable(source, name, train):
            return name, test
    if others:
        say(f"No labelled validation split is among: {some(others)}. A part of the training images is held out.")
    return "holdout", None


def _read_if_usable(source: Source, name: str, train: Labelled) -> Labelled | None:
    """Returns None for a split whose labels are hidden, or whose folders are no classes, as in `test/images`."""
    with contextlib.suppress(NoLabelsError):
        found = source.splits[name]()
        if _has_labels(found) and (found.is_typed or set(found.classes) & set(train.classes)):
            return found
    return None


def _present(labelled: Labelled) -> list[str]:
    return [labelled.classes[label] for label in np.unique(labelled.split.labels)]


def _is_no_label(name: str) -> bool:
    return name in _NO_LABEL or name.lower() in _NO_LABEL_IN_ANY_CASE


def _has_labels(labelled: Labelled) -> bool:
    return not (labelled.is_typed and all(map(_is_no_label, _present(labelled))))


def _example(labelled: Labelled, name: str) -> str:
    images, split = labelled.split.images, labelled.split
    row = int(split.rows[split.labels == labelled.classes.index(name)][0])
    return f"The image {images.where(row)}" if isinstance(images, EncodedImages) else "An image"


def _check_labels(train: Labelled) -> None:
    advice = "Mend that, or list the classes to keep in data.classes."
    spelling: dict[str, str] = {}
    for name in _present(train):
        if _is_no_label(name):
            raise UserError(f"{_example(train, name)} has the label {name!r}, which stands for none. {advice}")
        key = unicodedata.normalize("NFKC", name).casefold().strip(".*`'\"").replace("_", " ")
        # Single letters are classes in both cases, as in EMNIST.
        if len(key) > 1 and (other := spelling.setdefault(key, name)) != name:
            raise UserError(f"The training set has both {other!r} and {name!r} as labels. {advice}")


def _check_no_file_is_in_both(train: Split, val: Split, name: str) -> None:
    one, other = train.images, val.images
    if not (isinstance(one, FileImages) and isinstance(other, FileImages) and one.folder == other.folder):
        return
    if both := set(other.names.tolist()).intersection(one.names.tolist()):
        raise UserError(f"{one.folder / min(both).decode(errors='replace')} is listed for both training and {name}.")


def _relabel(labelled: Labelled, classes: list[str]) -> Split:
    """Keeps these classes, numbered in their order. Files are sorted by class, so that every layout gives one order."""
    label_of = {name: label for label, name in enumerate(classes)}
    labels = np.array([label_of.get(name, -1) for name in labelled.classes])[labelled.split.labels]
    split = Split(labelled.split.images, labelled.split.rows, labels).take(labels >= 0)
    return split.take(np.argsort(split.labels, kind="stable")) if isinstance(split.images, EncodedImages) else split
