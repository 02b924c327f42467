"""Gradients at initialisation under pre-norm and post-norm (Xiong et al., 2020), from normzoo's blocks.

Prints the figures in docs/results.md, which also describes the set-up.
"""

import argparse
from collections.abc import Iterable
from statistics import median
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import normzoo

WIDTH, IMAGES, PATCHES = 64, 256, 16


class Measurement(NamedTuple):
    gradients: list[float]  # the Frobenius norm of the gradient of each block's second MLP matrix
    norm_inputs: list[float]  # ‖x‖²/d of what enters each norm, in order


def measure(placement: str, depth: int, seed: int) -> Measurement:
    torch.manual_seed(seed)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:IMAGES]), torch.tensor(digits.target[:IMAGES])
    patches = F.unfold(((images - images.mean()) / images.std())[:, None], kernel_size=2, stride=2).mT
    tokens = patches @ torch.randn(4, WIDTH).double() / 2 + torch.randn(PATCHES, WIDTH).double()

    sizes: dict[str, Any] = {"embed_dim": WIDTH, "depth": depth, "num_heads": 4, "act_layer": "relu", "norm_eps": 1e-5}
    model: Any = timm.create_model("vit_micro_patch4_32_nz", placement=placement, dtype=torch.float64, **sizes)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_normal_(layer.weight)

    norm_inputs: list[float] = []
    for row in normzoo.describe(model).norms:
        model.get_submodule(row.site).register_forward_pre_hook(
            lambda _, inputs: norm_inputs.append(inputs[0].square().mean().item())
        )
    logits = model.head(model.norm(model.blocks(tokens / tokens.std())))
    F.cross_entropy(logits.flatten(0, 1), labels.repeat_interleave(PATCHES)).backward()
    return Measurement([block.mlp.fc2.weight.grad.norm().item() for block in model.blocks], norm_inputs)


def spread(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return f"{median(ordered):.2f} ({ordered[0]:.2f} to {ordered[-1]:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    for placement in ("post", "pre"):
        runs = {depth: [measure(placement, depth, seed) for seed in seeds] for depth in (6, 12, 24)}
        print(f"{placement}-norm, median (range) of {len(seeds)} seeds")
        for depth, measurements in runs.items():
            print(f"  G of the last block, L = {depth}: {spread(m.gradients[-1] for m in measurements)}")
        print(f"  G last / G first, L = 12: {spread(m.gradients[-1] / m.gradients[0] for m in runs[12])}")
        sizes = [median(column) for column in zip(*(m.norm_inputs for m in runs[12]), strict=True)]
        if placement == "post":
            print(f"  ‖x‖²/d at each block's second norm, L = 12: {min(sizes[1::2]):.2f} to {max(sizes[1::2]):.2f}")
        else:
            print(f"  ‖x‖²/d at block 1, block 12 and the final norm: {sizes[0]:.2f}, {sizes[-3]:.2f}, {sizes[-1]:.2f}")


if __name__ == "__main__":
    main()
