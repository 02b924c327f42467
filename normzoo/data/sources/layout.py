"""Tells which of a root's folders are splits and which are classes. docs/data.md states the rules."""

import os
from collections import Counter
from pathlib import Path

from ...config.schema import DataConfig
from ...errors import UserError
from .listing import PLAIN_NAMES, WHOLE, Folder, missing_numbers, refuse_dangling_link, role, some, split_word

IMAGE_FOLDERS = ("images", "imgs", "jpegimages")
_FEW_FOLDERS = 6  # in a longer list, `images` is a class


def without_wrapper(folder: Folder) -> Folder:
    """Returns `train/train` for a `train` that holds nothing else, as unpacking an archive often leaves it."""
    name, inside = folder.path.name, folder.peek()
    return inside.folders[name] if split_word(name) and list(inside.folders) == [name] and not inside.images else folder


def split_folders(root: Folder, config: DataConfig, has_training_table: bool) -> dict[str, Folder]:
    """Returns them by name. If the root's own folders are the classes, it is among them as `WHOLE`."""
    folders = {name: without_wrapper(folder) for name, folder in root.folders.items()}
    paths = {name: root.path / Path(name).expanduser() for name in (config.train_split, config.val_split) if name}
    given = {
        name: folders.get(name) or without_wrapper(Folder(path))
        for name, path in paths.items()
        if name != WHOLE and os.path.lexists(path)
    }
    splits = {name: folder for name, folder in folders.items() if split_word(name)}
    if config.train_split in given:
        return splits | given
    if config.train_split != WHOLE and _has_training_folder(root, splits | given, has_training_table):
        return _with_parts_joined(root, splits) | given
    classes = {name: folder for name, folder in root.folders.items() if not _is_no_class(name, folders, given)}
    return {WHOLE: root.with_folders(classes)} | {name: splits[name] for name in splits if name not in classes} | given


def _is_no_class(name: str, folders: dict[str, Folder], given: dict[str, Folder]) -> bool:
    """Returns whether the config names it as a split, or it is an empty split, or it repeats its neighbours."""
    folder = folders[name].peek()
    if any(split.path.resolve().is_relative_to(folder.path.resolve()) for split in given.values()):
        return True
    inner = folder.folders.keys()
    if folder.images or len(inner) < (1 if split_word(name) else 2):
        return not folder.images and name.lower() in PLAIN_NAMES
    # Classes 0, 1 and 2 may well have subfolders 0 and 1, but then these neighbours have them too.
    return all(each in folders and not inner & folders[each].peek().folders.keys() for each in inner)


def _has_training_folder(root: Folder, splits: dict[str, Folder], has_table: bool) -> bool:
    """Returns whether a folder that is named like a training set is one, and not a class."""
    named = {name: folder for name, folder in splits.items() if role(name) == "train"}
    if not named:
        return False
    for folder in named.values():
        refuse_dangling_link(folder.path)
    classes = {name for folder in named.values() for name in folder.folders}
    held_out = [folder.peek() for name, folder in splits.items() if name not in named]
    others = [name for name, folder in root.folders.items() if name not in splits and folder.holds_images()]
    if not classes:
        return has_table or not others or (len(others) == 1 and any(folder.images for folder in held_out))
    if len(others) <= len(classes) or any(classes & folder.folders.keys() for folder in held_out):
        return True
    if any(folder.images for folder in named.values()):
        return False
    raise _ambiguous(root, f"{some(named)} could be a split, or a class like {some(others)}")


def _with_parts_joined(root: Folder, splits: dict[str, Folder]) -> dict[str, Folder]:
    """Joins `train.X1`, `train.X2` and so on, if each has other classes."""
    parts = {name: folder for name, folder in splits.items() if role(name) == "train"}
    classes = [item for folder in parts.values() for item in folder.folders.items()]
    if len(parts) < 2 or "train" in map(str.lower, parts) or not classes or len(dict(classes)) < len(classes):
        return splits
    if faulty := [folder.path for folder in parts.values() if folder.images or not folder.folders]:
        raise UserError(f"{faulty[0]} is a part of the training set, so it must hold class folders alone.")
    if gaps := missing_numbers(parts):
        raise UserError(
            f"The training set in {root.path} ({some(parts)}) lacks part {some(gaps)}. Restore it, renumber the "
            "parts, or name one with data.train_split."
        )
    whole = Folder(root.path, ([], [], dict(sorted(classes))))
    return {"training parts": whole} | {name: folder for name, folder in splits.items() if name not in parts}


def check_are_classes(root: Folder) -> None:
    names = list(root.folders)
    words = [word for name in names if (word := split_word(name))]
    nested = [folder.peek() for folder in root.folders.values() if not folder.peek().images]
    shared = sorted(name for name, count in Counter(n for f in nested for n in f.folders).items() if count > 1)
    is_mostly_splits = 2 * len(words) >= len(names) and (len(set(words)) > 1 or shared)
    if is_mostly_splits or any(name.lower() in PLAIN_NAMES and role(name) != "train" for name in names):
        raise _ambiguous(root, f"the folders seem to be splits ({some(names)}), but none is called train")
    if 1 < len(names) <= _FEW_FOLDERS and (images := [name for name in names if name.lower() in IMAGE_FOLDERS]):
        raise _ambiguous(root, f"{images[0]} seems to be no class ({some(names)}), and no table labels its images")
    if len(shared) > 1:
        both = f"several folders ({some(names)}) hold the same subfolders ({some(shared)})"
        raise _ambiguous(root, f"{both}, so they seem to be splits")


def _ambiguous(root: Folder, reason: str) -> UserError:
    return UserError(
        f"In {root.path}, {reason}. Name the folder to train on with data.train_split, "
        "or set data.train_split=. if these folders are the classes."
    )
