"""Writes a run's `model/` folder."""

import dataclasses
import itertools
import json
import shlex
import shutil
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from timm.utils import natural_key
from torch import nn

from ...data.batches import InputFormat
from ...files import flush_to_disk
from ...internals import save_for_hf
from ...runs.folder import RunFolder
from ...terminal import say
from .outputs import fixed_outputs, gives_outputs

CLASS_MAP = "class_map.txt"


def export_model(model: nn.Module, inputs: InputFormat, classes: list[str], run: RunFolder) -> None:
    """Writes timm's hub format and a class map. The folder appears whole, and only if it loads as this model."""
    folder, outputs = run.model, fixed_outputs(model, [inputs.channels, inputs.size, inputs.size])
    run.write_json(run.outputs, outputs)
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    data_config = dataclasses.asdict(inputs) | {
        "input_size": (inputs.channels, inputs.size, inputs.size),
        "interpolation": "bicubic",
        "crop_mode": "center",
    }
    try:
        save_for_hf(model, str(partial), {"label_names": classes}, safe_serialization=True, data_config=data_config)
        _drop_repeated_num_classes(partial / "config.json")
        _check_reloads(partial, outputs)
    except (SafetensorError, OSError) as error:  # a full disk, as a rule
        shutil.rmtree(partial, ignore_errors=True)
        raise OSError(f"Cannot write {folder}: {error}") from None
    except Exception as error:  # a user's model may raise anything
        shutil.rmtree(partial, ignore_errors=True)
        say(f"The model cannot be exported: {str(error).partition(chr(10))[0].rstrip('.')}.")
        return
    (partial / CLASS_MAP).write_text("".join(f"{_as_line(name)}\n" for name in classes), encoding="utf-8")
    shutil.copymode(partial / "config.json", partial / "model.safetensors")  # safetensors writes it private
    for path in (*partial.iterdir(), partial):
        flush_to_disk(path)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def _check_reloads(folder: Path, outputs: dict[str, Any]) -> None:
    with torch.random.fork_rng(devices=[]):
        reloaded = timm.create_model(f"local-dir:{folder}", pretrained=True).to(outputs["device"]).eval()
    if not gives_outputs(reloaded, outputs, tolerance=1e-4):
        raise ValueError(f"timm rebuilds it as a {type(reloaded).__name__} that gives other outputs")


def _drop_repeated_num_classes(path: Path) -> None:
    """Leaves it at the top level alone. transformers passes both that and `model_args` to timm, and would fail."""
    config = json.loads(path.read_text(encoding="utf-8"))
    config.get("model_args", {}).pop("num_classes", None)
    path.write_text(json.dumps(config, indent=2), encoding="utf-8")


def _as_line(name: str) -> str:
    """Returns the name as timm will read it back: on one line of UTF-8, without space around it."""
    return name.replace("\r", " ").replace("\n", " ").encode(errors="replace").decode().strip()


def _timm_sorts_alike(classes: list[str]) -> bool:
    """Returns whether timm is sure to number these classes as we do. It leaves ties, such as `a` and `A`, to chance."""
    try:
        return all(natural_key(first) < natural_key(second) for first, second in itertools.pairwise(classes))
    except ValueError:  # a digit that is no number, such as ²
        return False


def tell_class_order(classes: list[str], folder: Path, is_subset: bool) -> None:
    """Gives the flag that timm's scripts need, if they would number the data's class folders in another way."""
    if not folder.is_dir() or (_timm_sorts_alike(classes) and not is_subset):
        return
    flag = f"--class-map {shlex.quote(str(folder / CLASS_MAP))}"
    say(f"timm's scripts would number these classes in another order, and score the model wrongly. Give them {flag}")
    if changed := [name for name in classes if _as_line(name) != name]:
        say(f"Warning: a class map cannot hold the name {changed[0]!r}, so timm would leave that class out. Rename it.")
