"""Prints the table in docs/methods.md: each method's step time and memory, against pre-norm's."""

import argparse
import statistics
import time
from typing import Any

import timm
import torch
import yaml

from normzoo.config.loading import PRESETS
from normzoo.internals import dynamo_config
from normzoo.reports.sweep_tables import Table
from normzoo.training.setup import hardware
from normzoo.training.setup.compiling import compile_blocks

MODEL: dict[str, Any] = {"model_name": "vit_tiny_patch16_224_nz", "img_size": 32, "patch_size": 4, "num_classes": 10}
PRESET_NAMES = (
    *("pre-ln", "hyper-connections", "mhc", "attn-residuals", "block-attn-residuals", "siamese-norm", "keel"),
    *("hybrid-norm", "gated-attention", "value-residual", "soft-cap", "modern-vit"),
)
OPTIONS = (
    {"sigma_reparam": True},
    {"norm": "rmsnorm-zero-centered"},
    {"swiglu": True},
    {"rope": True},
    {"registers": 4},
    {"patch_norm": True},
)


def designs() -> dict[str, dict[str, Any]]:
    presets = {name: yaml.safe_load((PRESETS / f"{name}.yaml").read_text())["model"] for name in PRESET_NAMES}
    return presets | {f"{key}={str(value).lower()}": {key: value} for each in OPTIONS for key, value in each.items()}


def kept_bytes(model: torch.nn.Module, images: torch.Tensor) -> int:
    """Returns the size of what the backward pass keeps, without the parameters."""
    kept = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(images)
    own = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in own)


def step_seconds(model: torch.nn.Module, optimizer: torch.optim.Optimizer, images: torch.Tensor) -> float:
    start = time.perf_counter()
    loss = model(images).logsumexp(dim=1).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    device = hardware.use_machine(1)
    images = torch.randn(args.batch, 3, 32, 32, device=device)

    chosen = {name: each for name, each in designs().items() if name in ("pre-ln", *(args.names or [name]))}
    models = {name: timm.create_model(**MODEL, **options).to(device) for name, options in chosen.items()}
    optimizers = {name: torch.optim.AdamW(model.parameters(), 1e-5, fused=True) for name, model in models.items()}
    memory = {name: kept_bytes(model, images) for name, model in models.items()}
    if args.compile:
        dynamo_config().recompile_limit = 12 * len(models)
        for model in models.values():
            compile_blocks(model, key="benchmark")
    # In turns, so that a slow minute costs all alike. The first warms up.
    turns = [
        {name: step_seconds(models[name], optimizers[name], images) for name in models} for _ in range(args.turns + 1)
    ]

    parameters = {name: sum(value.numel() for value in model.parameters()) for name, model in models.items()}
    rows = [
        {
            "Preset or option": f"`{name}`",
            "Step time": f"{statistics.median(turn[name] / turn['pre-ln'] for turn in turns[1:]):.2f}",
            "Memory": f"{memory[name] / memory['pre-ln']:.2f}",
            "Parameters": f"{parameters[name] / parameters['pre-ln']:.2f}",
        }
        for name in models
    ]
    print(Table("", rows[1:]).markdown(str.strip))
    print(f"pre-ln: {statistics.median(turn['pre-ln'] for turn in turns[1:]):.2f} s, {memory['pre-ln'] / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
