"""Writes a run's `model/` folder."""

import dataclasses
import shutil
from pathlib import Path

from safetensors import SafetensorError
from timm.models._hub import save_for_hf
from torch import nn

from ..data.batches import InputFormat
from ..files import flush_to_disk


def export_model(model: nn.Module, inputs: InputFormat, classes: list[str], folder: Path) -> None:
    """Writes timm's hub format. The folder appears whole or not at all."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    data_config = dataclasses.asdict(inputs) | {
        "input_size": (inputs.channels, inputs.size, inputs.size),
        "interpolation": "bicubic",
        "crop_mode": "center",
    }
    try:
        save_for_hf(model, str(partial), {"label_names": classes}, safe_serialization=True, data_config=data_config)
    except SafetensorError as error:  # a full disk, as a rule
        shutil.rmtree(partial)
        raise OSError(f"Cannot write {folder}: {error}") from None
    shutil.copymode(partial / "config.json", partial / "model.safetensors")  # safetensors writes it private
    for path in (*partial.iterdir(), partial):
        flush_to_disk(path)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
