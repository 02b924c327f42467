"""Writes a run's `model/` folder."""

import dataclasses
import itertools
import json
import shlex
import shutil
from pathlib import Path

import timm
import torch
from safetensors import SafetensorError
from timm.utils import natural_key
from torch import nn

from ...data.batches import InputFormat
from ...files import flush_to_disk
from ...internals import save_for_hf
from ...terminal import say

CLASS_MAP = "class_map.txt"


def export_model(model: nn.Module, inputs: InputFormat, classes: list[str], folder: Path) -> None:
    """Writes timm's hub format and a class map. The folder appears whole, and only if it loads as this model."""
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
    _drop_repeated_num_classes(partial / "config.json")
    if fault := _reloading_fault(model, partial, inputs):
        shutil.rmtree(partial)
        say(f"The model cannot be exported: {fault}. `normzoo eval` and `Run.model()` use its last checkpoint instead.")
        return
    (partial / CLASS_MAP).write_text("".join(f"{_as_line(name)}\n" for name in classes), encoding="utf-8")
    shutil.copymode(partial / "config.json", partial / "model.safetensors")  # safetensors writes it private
    for path in (*partial.iterdir(), partial):
        flush_to_disk(path)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


@torch.no_grad()
def _reloading_fault(model: nn.Module, folder: Path, inputs: InputFormat) -> str | None:
    """Returns how the model that timm builds from the folder falls short of this one, if it does."""
    device, outputs = next(model.parameters()).device, []
    with torch.random.fork_rng(devices=[device] * (device.type == "cuda")):
        try:
            reloaded = timm.create_model(f"local-dir:{folder}", pretrained=True).to(device).eval()
        except Exception as error:  # a user's entry point may raise anything
            return f"timm fails to load it ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
        for each in (model, reloaded):
            torch.manual_seed(0)
            outputs.append(each(torch.randn(2, inputs.channels, inputs.size, inputs.size).to(device)))
    expected, got = outputs
    if got.shape != expected.shape or not torch.allclose(got, expected, rtol=1e-4, atol=1e-6, equal_nan=True):
        return f"timm rebuilds it as a {type(reloaded).__name__} that gives other outputs"
    return None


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
