"""Parquet files in Hugging Face's layout.

Parquet has no quick access to single rows, so each file's encoded images are copied once into a flat
file in the cache, and read from there by offset.
"""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...config.schema import DataConfig
from ...errors import UserError, import_extra
from ...files import replacing
from ..images import Source
from .listing import normal_name
from .shards import Shard, cache_path, distinct_names, load_shards

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "fine_label", "labels", "class")
_ROWS_AT_A_TIME = 64


def _column(path: Path, present: list[str], accepted: tuple[str, ...]) -> str:
    for name in accepted:
        if name in present:
            return name
    advice = "" if accepted is _IMAGE_COLUMNS else " Name the labels' with data.label_column."
    raise UserError(f"{path} has no column called {' or '.join(accepted)}; it has {', '.join(present)}.{advice}")


def _read_shard(config: DataConfig, path: Path) -> Shard:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading parquet files")
    try:
        file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        schema = file.schema_arrow
        label_column = _column(path, schema.names, (config.label_column,) if config.label_column else _LABEL_COLUMNS)
        labels = file.read([label_column]).column(0).to_pylist()
        if not all(isinstance(label, int | str) for label in labels):
            raise ValueError(f"its column {label_column!r} must hold a class number or name in every row")
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})

        pack, index = (cache_path(path, "parquet", suffix) for suffix in (".bin", ".npz"))
        if not (pack.exists() and index.exists()):
            _pack(file, _column(path, schema.names, _IMAGE_COLUMNS), pack, index)
        with np.load(index) as arrays:
            offsets, names = arrays["offsets"], distinct_names(features.get(label_column, {}).get("names"))
            found = (offsets[:-1], np.diff(offsets), arrays["file_names"], np.array(labels), names)
            return Shard(path, pack, *found, _short_columns(file, label_column, features), arrays["outside"])
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None


def _short_columns(file: Any, label_column: str, features: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns the other columns of words, numbers or switches, as strings."""
    names = [f.name for f in file.schema_arrow if not f.type.num_fields and "binary" not in str(f.type)]
    columns = {}
    for name in names:
        if name != label_column:
            named = dict(enumerate(features.get(name, {}).get("names") or []))
            cells = file.read([name]).column(0).to_pylist()
            columns[name] = np.array(
                ["" if cell is None else str(named.get(cell, cell)) for cell in cells], dtype=object
            )
    return columns


def _pack(file: Any, column: str, pack: Path, index: Path) -> None:
    pack.parent.mkdir(parents=True, exist_ok=True)
    offsets, file_names, outside = [0], [], []
    with replacing(pack) as unfinished, unfinished.open("wb") as stream:
        for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=[column], use_threads=False):
            for cell in batch.column(0).to_pylist():
                encoded, name = (cell.get("bytes"), cell.get("path") or "") if isinstance(cell, dict) else (cell, "")
                outside.append(os.fsencode(name) if encoded is None else b"")  # a copy would outlive a change
                if not isinstance(encoded, bytes | None):
                    raise ValueError(f"its column {column!r} does not hold encoded images")
                offsets.append(offsets[-1] + stream.write(encoded or b""))
                file_names.append(normal_name(Path(name).name).encode())
    with replacing(index) as unfinished, unfinished.open("wb") as stream:
        names, paths = (np.array(texts, dtype=np.bytes_) for texts in (file_names, outside))
        np.savez(stream, offsets=np.array(offsets), file_names=names, outside=paths)


def load_parquet(root: Path, config: DataConfig) -> Source:
    return load_shards(root, config, (".parquet",), partial(_read_shard, config))
