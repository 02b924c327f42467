"""Images in a folder for each class, and the ImageNet relatives that are stored that way."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...config.schema import DataConfig
from ...errors import UserError
from ...files import read_text
from ...terminal import say
from ..download import Archive, obtain
from ..images import FileImages, Source, Split

VAL_NAMES = ("val", "valid", "validation", "test")
_EXTENSIONS = {"jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "ppm", "pgm"}
_LITTER = ("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini")
_SPLIT_WORD = re.compile(
    r"^(train(ing)?|val|valid|validation|test(ing)?)([-_ ](set|data|images))?$|[-_ ](train|test|val)$"
)
_MOST_SPLITS = 4
_TINY_ANNOTATIONS = "val_annotations.txt"


def normal_name(name: str) -> str:
    """macOS spells accents in file names with two code points, and most other systems with one."""
    return unicodedata.normalize("NFC", name)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _LITTER]
    except OSError as error:
        raise UserError(f"Cannot list the folder {folder}: {error.strerror}.") from None
    return sorted(visible, key=lambda entry: normal_name(entry.name))


def _subfolders(folder: Path) -> dict[str, Path]:
    return {normal_name(entry.name): Path(entry.path) for entry in _entries(folder) if entry.is_dir()}


def _extension(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def _image_files(folder: Path, prefix: str, passed_over: Counter[str]) -> Iterator[str]:
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _image_files(Path(entry.path), f"{prefix}{entry.name}/", passed_over)
        elif _extension(entry.name) in _EXTENSIONS:
            yield prefix + entry.name
        elif not entry.name.endswith("_boxes.txt"):  # Tiny ImageNet's
            passed_over[_extension(entry.name)] += 1


def _files_by_class(folder: Path) -> dict[str, list[str]]:
    if (folder / _TINY_ANNOTATIONS).is_file() and (folder / "images").is_dir():
        return _annotated_files(folder)
    if loose := [entry.name for entry in _entries(folder) if _extension(entry.name) in _EXTENSIONS]:
        raise UserError(
            f"{folder / loose[0]} is in no class folder, like {len(loose) - 1} other images there. "
            "Each image belongs in a folder named after its class."
        )
    passed_over: Counter[str] = Counter()
    files = {name: list(_image_files(path, f"{path.name}/", passed_over)) for name, path in _subfolders(folder).items()}
    if passed_over:
        kinds = ", ".join(
            f"{count} {f'.{kind}' if kind else 'without extension'}" for kind, count in passed_over.items()
        )
        say(f"Files in {folder} that are not taken as images: {kinds}")
    return files


def _annotated_files(folder: Path) -> dict[str, list[str]]:
    """Tiny ImageNet's validation split: one folder of images, and a table of their classes."""
    table = folder / _TINY_ANNOTATIONS
    files: dict[str, list[str]] = {}
    for fields in sorted(line.split() for line in read_text(table, 1 << 24).splitlines() if line.strip()):
        if len(fields) < 2:
            raise UserError(f"{table}: the line for {fields[0]} names no class.")
        files.setdefault(fields[1], []).append(f"images/{fields[0]}")
    return files


def _split(folder: Path, files: dict[str, list[str]], classes: list[str]) -> Split:
    """Labels come from the training classes, so a class that validation lacks shifts nothing."""
    if strangers := sorted({name for name, images in files.items() if images} - set(classes)):
        raise UserError(f"{folder} has the class {strangers[0]!r}, which the training folder lacks.")
    names = [name for class_name in classes for name in files.get(class_name, [])]
    labels = [label for label, class_name in enumerate(classes) for _ in files.get(class_name, [])]
    return Split.whole(FileImages(folder, names), labels)


def load_folder(root: Path, config: DataConfig) -> Source:
    splits = {name.lower(): path for name, path in _subfolders(root).items()}
    # In a longer list of folders, "bullet_train" is a class.
    looks_like_splits = len(splits) <= _MOST_SPLITS and any(map(_SPLIT_WORD.search, splits))
    if "train" not in splits and (looks_like_splits or splits.keys() & set(VAL_NAMES)):
        raise UserError(
            f"{root} seems to hold splits ({', '.join(list(splits)[:5])}), but none is called train. Rename that one."
        )
    train_folder = splits.get("train", root)
    train_files = _files_by_class(train_folder)
    if not train_files:
        raise UserError(f"{train_folder} holds no class folders. Expected {root}/train/<class>/<image>.")
    if empty := [name for name, images in train_files.items() if not images]:
        raise UserError(f"The class folder {train_folder / empty[0]} holds no images. Fill or remove it.")
    classes = list(train_files)
    train = _split(train_folder, train_files, classes)

    val_folder = root / Path(config.val_split).expanduser() if config.val_split else _find_val_folder(splits, classes)
    if val_folder is None:
        if "train" in splits and len(splits) > 1:
            others = ", ".join(path.name for name, path in splits.items() if name != "train")
            say(f"No labelled validation folder was recognised among: {others}. Name one with data.val_split.")
        return Source(classes, train, None)
    val = _split(val_folder, _files_by_class(val_folder), classes)
    if not len(val):
        raise UserError(f"{val_folder} holds no images. Fill or remove it.")
    return Source(classes, train, val, val_folder.name)


def _find_val_folder(splits: dict[str, Path], classes: list[str]) -> Path | None:
    name = next((name for name in VAL_NAMES if name in splits), None)
    is_unlabelled = name == "test" and not _subfolders(splits[name]).keys() & set(classes)
    return None if name is None or is_unlabelled else splits[name]


def _holds_imagenet_classes(folder: Path) -> bool:
    return any((folder / "train").glob("n[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9]"))


def load_imagenet(root: Path, config: DataConfig) -> Source:
    for folder in (root / "imagenet", root):
        if _holds_imagenet_classes(folder):
            return load_folder(folder, config)
    raise UserError(
        f"ImageNet is not in {root}, and its licence rules out downloading it for you. Put it in "
        f"{root / 'imagenet'} as train/<wnid>/*.JPEG and val/<wnid>/*.JPEG, or set data.root to where it is."
    )


def load_archived_folder(archive: Archive, root: Path, config: DataConfig) -> Source:
    """`root` holds the archive's folder, or is that folder."""
    is_tiny_itself = archive is TINY_IMAGENET and (root / "val" / _TINY_ANNOTATIONS).is_file()
    if root.name == archive.folder or is_tiny_itself:
        return load_folder(root, config)
    folder = root / archive.folder
    return load_folder(folder if folder.exists() else obtain(archive, root, config), config)


def _imagenette(folder: str, md5: str) -> Archive:
    return Archive(f"https://s3.amazonaws.com/fast-ai-imageclas/{folder}.tgz", md5, folder, "train/, val/")


TINY_IMAGENET = Archive(
    "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
    "90528d7ca1a48142e341f4ef8d21d0de",
    "tiny-imagenet-200",
    "train/, val/",
)
IMAGENETTE = _imagenette("imagenette2", "fe2fc210e6bb7c5664d602c3cd71e612")
IMAGENETTE_320 = _imagenette("imagenette2-320", "3df6f0d01a2c9592104656642f5e78a3")
IMAGENETTE_160 = _imagenette("imagenette2-160", "e793b78cc4c9e9a4ccc0c1155377a412")
