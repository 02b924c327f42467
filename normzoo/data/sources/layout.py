"""Tells which of a root's folders are splits and which are classes. docs/data.md states the rules."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ...config.schema import DataConfig
from ...errors import UserError
from ...terminal import say
from .label_tables import LabelTables
from .listing import VAL_NAMES, loose_images, refuse_dangling_link, split_word, subfolders
from .table_rows import NoLabelsError

_IMAGE_FOLDERS = ("images", "imgs", "jpegimages")
_FEW_FOLDERS = 6  # in a longer list, `images` is a class


@dataclass(frozen=True)
class Layout:
    train: list[Path]  # the root itself, a folder in it, or the parts of one training set
    splits: list[Path]  # the root's other folders that are no classes


@dataclass(frozen=True)
class _Folder:
    name: str
    path: Path
    has_images: bool  # directly in it
    subfolders: frozenset[str]

    @classmethod
    def look_into(cls, name: str, path: Path) -> "_Folder":
        try:
            inner = without_wrapper(path)
            return cls(name, path, bool(loose_images(inner)), frozenset(subfolders(inner)))
        except UserError:  # it is reported if it turns out to be needed
            return cls(name, path, False, frozenset())

    @property
    def is_empty(self) -> bool:
        return not (self.has_images or self.subfolders)

    def could_be_class(self) -> bool:
        """Folders of code or logs have no images in their first two levels."""
        return self.has_images or any(self.look_into(name, self.path / name).has_images for name in self.subfolders)


def without_wrapper(folder: Path) -> Path:
    """Returns `train/train` for a `train` that holds nothing else, as unpacking an archive often leaves it."""
    if split_word(folder.name) and list(subfolders(folder)) == [folder.name] and not loose_images(folder):
        return folder / folder.name
    return folder


def find_layout(root: Path, config: DataConfig, tables: LabelTables) -> Layout:
    """Raises a UserError where the folders could be either splits or classes."""
    folders = [_Folder.look_into(name, path) for name, path in subfolders(root).items()]
    val = root / Path(config.val_split).expanduser() if config.val_split else None
    candidates = [folder for folder in folders if not _is_split_among_classes(folder, folders, val)]
    if config.train_split:
        train = [root / Path(config.train_split).expanduser()]
    else:
        train = _training_folders(root, folders, val, tables) or [_image_folder(root, candidates, tables)]
        if train == [root] and not (config.labels or loose_images(root)):
            _check_are_classes(root, candidates)
            if unread := tables.near(root):
                say(f"{unread[0]} is not read: the folders are the classes. To use its labels, set data.labels.")
    taken = [folder.path for folder in candidates] if train == [root] else train
    return Layout(train, [folder.path for folder in folders if folder.path not in taken])


def _is_split_among_classes(folder: _Folder, folders: list[_Folder], val: Path | None) -> bool:
    """Returns whether it is the config's validation folder, or an empty one, or repeats its neighbours."""
    if val is not None and Path(os.path.realpath(val)).is_relative_to(os.path.realpath(folder.path)):
        return True
    if folder.name.lower() in VAL_NAMES and folder.is_empty:
        return True
    if folder.has_images or len(folder.subfolders) < (1 if split_word(folder.name) else 2):
        return False
    # Classes 0, 1 and 2 may well have subfolders 0 and 1, but then these neighbours have them too.
    return folder.subfolders <= {other.name for other in folders if not other.subfolders & folder.subfolders}


def _training_folders(root: Path, folders: list[_Folder], val: Path | None, tables: LabelTables) -> list[Path]:
    """Returns the folders that are named like a training set and built like one."""
    named = [folder for folder in folders if folder.name.lower() == "train"]
    is_called_train = bool(named)
    named = named or [folder for folder in folders if split_word(folder.name, first_word_only=True) == "train"]
    if not named:
        return []
    for folder in named:
        refuse_dangling_link(folder.path)
    held_out = [folder for folder in folders if split_word(folder.name) in ("val", "test", "eval")]
    held_out += [_Folder.look_into(val.name, val)] if val else []
    others = [f for f in folders if not (split_word(f.name) or f.path == val) and f.could_be_class()]
    classes = frozenset().union(*(folder.subfolders for folder in named))

    if not classes:  # flat: splits with a table of labels, or a class called train
        has_table = bool(tables.given) or any(split_word(path.stem) == "train" for path in tables.near(root))
        is_split = has_table or not others or (any(folder.has_images for folder in held_out) and len(others) == 1)
    elif not others or any(classes & folder.subfolders for folder in held_out):
        is_split = True
    elif not is_called_train:
        is_split = False
    elif len(others) <= len(classes):
        is_split = True
    elif named[0].has_images or (len(classes) == 1 and all(folder.subfolders == classes for folder in others)):
        is_split = False
    else:
        raise _ambiguous(root, f"train could be a split, or a class like {_some(f.name for f in others)}")
    if not is_split:
        return []
    if len(named) > 1 and not (classes and sum(len(folder.subfolders) for folder in named) == len(classes)):
        raise _ambiguous(root, f"there are several training sets ({_some(folder.name for folder in named)})")
    if len(named) > 1 and (empty := [folder.path for folder in named if not folder.subfolders]):
        raise UserError(f"{empty[0]} is a part of the training set, but holds no class folders. Fill or remove it.")
    return [folder.path for folder in named]


def _image_folder(root: Path, folders: list[_Folder], tables: LabelTables) -> Path:
    """Returns the one folder whose images a table labels, or else the root."""
    filled = [folder for folder in folders if not folder.is_empty]
    found = [folder for folder in filled if folder.name.lower() in _IMAGE_FOLDERS] or filled
    if len(found) != 1 or not found[0].has_images:
        return root
    try:
        return found[0].path if tables.read_training(found[0].path) else root
    except NoLabelsError as error:
        if len(filled) > 1:
            raise
        say(f"{error} Until then, {found[0].name} is the only class.")  # all that a diffusion model needs
        return root


def _check_are_classes(root: Path, folders: list[_Folder]) -> None:
    names = [folder.name for folder in folders]
    words = {word for name in names if (word := split_word(name))}
    nested = [folder for folder in folders if folder.subfolders and not folder.has_images]
    counts = Counter(name for folder in nested for name in folder.subfolders)
    shared = sorted(name for name, count in counts.items() if count > 1)
    mostly_split_names = 2 * sum(bool(split_word(name)) for name in names) >= len(names)
    if {name.lower() for name in names} & set(VAL_NAMES) or (mostly_split_names and (len(words) > 1 or shared)):
        raise _ambiguous(root, f"the folders seem to be splits ({_some(names)}), but none is called train")
    if 1 < len(names) <= _FEW_FOLDERS and (images := [name for name in names if name.lower() in _IMAGE_FOLDERS]):
        raise _ambiguous(root, f"{images[0]} seems to be no class ({_some(names)}), and no table labels its images")
    if len(shared) > 1:
        both = f"several folders ({_some(names)}) hold the same subfolders ({_some(shared)})"
        if len(shared) >= len(folders) and not all(map(split_word, shared)):
            raise _ambiguous(root, f"{both}, so they seem to be splits")
        say(f"In {root}, {both}. The outer ones are taken as classes; if they are splits, set data.train_split.")
    if "train" in names:
        say(f"{root / 'train'} is taken as one of {len(names)} classes. If it is a split, set data.train_split.")


def choose_val_folder(layout: Layout) -> Path | None:
    """Returns the first of val, valid, validation and test. Beside `trainset`, `testset` will do too."""
    exact = {folder.name.lower(): folder for folder in layout.splits}
    is_plain = layout.train[0].name.lower() == "train"
    for word in ("val", "test"):
        if called := [name for name in VAL_NAMES if name in exact and split_word(name) == word]:
            return exact[called[0]]
        alike = [] if is_plain else [folder for folder in layout.splits if split_word(folder.name) == word]
        if len(alike) > 1:
            raise UserError(f"Name the folder to validate on with data.val_split: {_some(f.name for f in alike)}.")
        if alike:
            return alike[0]
    return None


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (", ..." if len(listed) > 5 else "")


def _ambiguous(root: Path, reason: str) -> UserError:
    return UserError(
        f"In {root}, {reason}. Name the folder to train on with data.train_split, "
        "or set data.train_split=. if these folders are the classes."
    )
