"""Image files in class folders or labelled by a table, and the ImageNet relatives that are stored that way."""

import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from ...config.schema import DataConfig
from ...errors import UserError
from ...files import read_text
from ...terminal import say
from ..download import Archive, obtain
from ..images import FileImages, Source, Split
from .label_tables import FilesByClass, LabelTables
from .layout import Layout, choose_val_folder, find_layout, without_wrapper
from .listing import image_files, loose_images, refuse_dangling_link, split_word, subfolders
from .table_rows import NoLabelsError

_TINY_ANNOTATIONS = "val_annotations.txt"
_KAGGLE_FOLDERS = ("ILSVRC", "Data", "CLS-LOC")


def _class_folders(folder: Path, no_classes: Collection[Path] = ()) -> FilesByClass:
    if loose := loose_images(folder):
        raise UserError(
            f"{folder / loose[0]} is in no class folder, like {len(loose) - 1} other images there. Each image belongs "
            "in a folder named after its class, or needs a row in a CSV file of labels in or beside its folder. "
            "If the folders in data.root are the classes, set data.train_split=. to say so."
        )
    passed_over: Counter[str] = Counter()
    folders = {name: path for name, path in subfolders(folder).items() if path not in no_classes}
    files = {name: list(image_files(path, f"{path.name}/", passed_over)) for name, path in folders.items()}
    if passed_over:
        kinds = ", ".join(
            f"{count} {f'.{kind}' if kind else 'without extension'}" for kind, count in passed_over.items()
        )
        say(f"Files in {folder} that are not taken as images: {kinds}")
    return files


def _is_annotated(folder: Path) -> bool:
    return (folder / _TINY_ANNOTATIONS).is_file() and (folder / "images").is_dir()


def _annotated_files(folder: Path) -> FilesByClass:
    """Reads Tiny ImageNet's validation split: one folder of images, and a table of their classes."""
    table = folder / _TINY_ANNOTATIONS
    files: FilesByClass = {}
    for fields in sorted(line.split() for line in read_text(table, 1 << 24).splitlines() if line.strip()):
        if len(fields) < 2:
            raise UserError(f"{table}: the line for {fields[0]} names no class.")
        files.setdefault(fields[1], []).append(f"images/{fields[0]}")
    return files


def _split(folder: Path, files: FilesByClass, classes: list[str]) -> Split:
    """Labels come from the training classes, so a class that validation lacks shifts nothing."""
    names = [name for class_name in classes for name in files.get(class_name, [])]
    labels = [label for label, class_name in enumerate(classes) for _ in files.get(class_name, [])]
    return Split.whole(FileImages(folder, names), labels)


def _training_files(layout: Layout, tables: LabelTables) -> tuple[Path, FilesByClass, dict[str, Path]]:
    """Returns the folder that the files' names start from, the files, and the class folders without any."""
    parts = [without_wrapper(folder) for folder in layout.train]
    if len(parts) == 1 and (tables.given or loose_images(parts[0])):
        if labelled := tables.read_training(parts[0]):
            return parts[0], labelled, {}
        if tables.given:
            raise UserError(f"data.labels: {tables.given} names none of the images in {parts[0]}.")
    base = Path(os.path.commonpath(parts))
    files: FilesByClass = {}
    empty: dict[str, Path] = {}
    for part in parts:
        found = _annotated_files(part) if _is_annotated(part) else _class_folders(part, layout.splits)
        if not found:
            raise UserError(f"{part} holds no class folders. Expected train/<class>/<image> under data.root.")
        prefix = "" if part == base else f"{part.relative_to(base)}/"
        files |= {name: [prefix + image for image in images] for name, images in found.items()}
        empty |= {name: part / name for name, images in found.items() if not images}
    return base, dict(sorted(files.items())), empty


def _validation_files(
    root: Path, layout: Layout, tables: LabelTables, classes: list[str], config: DataConfig
) -> tuple[Path, FilesByClass, str] | None:
    """Returns the folder, files and name of the validation split, if there is one with labels."""
    has_table, name = tables.is_used, config.val_split
    folder = root / Path(name).expanduser() if name else choose_val_folder(layout)
    if has_table and not (folder and os.path.lexists(folder) and (name or split_word(folder.name) == "val")):
        train = without_wrapper(layout.train[0])  # tables may divide the images of one folder
        for split in [name] if name else ["val"] if folder else ["val", "test"]:
            if files := _table_files(tables, train, split, is_optional=split == "test" and not name):
                return train, files, split
    if folder is None:
        return None
    name, folder = folder.name, without_wrapper(folder)
    is_optional = split_word(name) == "test" and not config.val_split  # test labels are often hidden
    if _is_annotated(folder):
        files = _annotated_files(folder)
    elif loose_images(folder) and (has_table or not is_optional):
        files = _table_files(tables, folder, name, is_optional)
    else:
        files = {}
    if not files and is_optional and not subfolders(folder).keys() & set(classes):
        return None
    files = files or _class_folders(folder)
    if not any(files.values()):
        raise UserError(f"{folder} holds no images. Fill or remove it, or set data.holdout.")
    return folder, files, name


def _table_files(tables: LabelTables, folder: Path, split: str, is_optional: bool) -> FilesByClass:
    try:
        return tables.read_validation(folder, split)
    except NoLabelsError:
        if is_optional:
            return {}
        raise


def load_folder(root: Path, config: DataConfig) -> Source:
    given_root, root = root, _inside_kaggle_folders(root)
    is_kaggle = root.absolute().parts[-3:] == _KAGGLE_FOLDERS
    tables = LabelTables(given_root, [root, root.absolute().parents[2]] if is_kaggle else [root], config)
    layout = find_layout(root, config, tables)
    train_folder, train_files, empty = _training_files(layout, tables)
    classes = list(train_files)
    train = _split(train_folder, train_files, classes)
    if config.holdout and not config.val_split:
        found = None
    elif not (found := _validation_files(root, layout, tables, classes, config)) and layout.splits:
        others = ", ".join(folder.name for folder in layout.splits)
        say(f"No labelled validation folder was recognised among: {others}. Name one with data.val_split.")
    if config.label_column and not tables.is_used:
        raise UserError(f"data.label_column has no effect: the labels in {root} come from no table.")
    if found is None:
        return Source(classes, train, None, empty_folders=empty)
    val_folder, val_files, val_name = found
    strangers = sorted({name for name, images in val_files.items() if images} - set(classes))
    if strangers and not isinstance(config.classes, str | list):  # a list leaves them out anyway
        raise UserError(f"{val_folder} has the class {strangers[0]!r}, which the training set lacks.")
    return Source(classes, train, _split(val_folder, val_files, classes), val_name, empty)


def _inside_kaggle_folders(root: Path) -> Path:
    """Descends to ILSVRC/Data/CLS-LOC, where Kaggle ships ImageNet's splits. Their label tables lie beside ILSVRC."""
    inner = (root.joinpath(*_KAGGLE_FOLDERS[depth:]) for depth in range(len(_KAGGLE_FOLDERS)))
    return next((folder for folder in inner if (folder / "train").is_dir() and not (root / "train").exists()), root)


def _holds_imagenet_classes(folder: Path) -> bool:
    for path in (folder, folder / "train", folder / _KAGGLE_FOLDERS[0]):
        refuse_dangling_link(path)
    return any((_inside_kaggle_folders(folder) / "train").glob("n" + "[0-9]" * 8))


def load_imagenet(root: Path, config: DataConfig) -> Source:
    for folder in (root / "imagenet", root):
        if _holds_imagenet_classes(folder):
            return load_folder(folder, config)
    raise UserError(
        f"ImageNet is not in {root}, and its licence rules out downloading it for you. Put it in "
        f"{root / 'imagenet'} as train/<wnid>/*.JPEG and val/<wnid>/*.JPEG or as Kaggle ships it, "
        "or set data.root to where it is."
    )


def load_archived_folder(archive: Archive, root: Path, config: DataConfig) -> Source:
    """Loads a data set that comes as an archive. `root` holds the archive's folder, or is that folder."""
    is_tiny_itself = archive is TINY_IMAGENET and (root / "val" / _TINY_ANNOTATIONS).is_file()
    if root.name == archive.folder or is_tiny_itself:
        return load_folder(root, config)
    folder = root / archive.folder
    refuse_dangling_link(folder)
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
