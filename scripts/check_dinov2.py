"""Loads facebook/dinov2-small into vit_small_patch14_dinov2_nz and compares their features.

    pip install transformers
    python scripts/check_dinov2.py FOLDER

FOLDER holds JPEG images. The model is downloaded from the Hugging Face hub. Exits 1 if the features differ, or if our
input normalisation is not the original's.
"""

import argparse
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoImageProcessor, Dinov2Model

import normzoo  # noqa: F401

REPOSITORY = "facebook/dinov2-small"
TOLERANCE = 1e-3
BLOCK_PARTS = {"attn.proj": "attention.output.dense"} | {
    name: name for name in ("norm1", "norm2", "mlp.fc1", "mlp.fc2")
}


def to_timm_keys(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {"cls_token": saved["embeddings.cls_token"], "pos_embed": saved["embeddings.position_embeddings"]}
    for kind in ("weight", "bias"):
        weights[f"patch_embed.proj.{kind}"] = saved[f"embeddings.patch_embeddings.projection.{kind}"]
        weights[f"norm.{kind}"] = saved[f"layernorm.{kind}"]
    for index in range(12):
        block, layer = f"blocks.{index}", f"encoder.layer.{index}"
        for branch in (1, 2):
            weights[f"{block}.ls{branch}.gamma"] = saved[f"{layer}.layer_scale{branch}.lambda1"]
        for kind in ("weight", "bias"):
            qkv = [saved[f"{layer}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
            weights[f"{block}.attn.qkv.{kind}"] = torch.cat(qkv)
            for ours, theirs in BLOCK_PARTS.items():
                weights[f"{block}.{ours}.{kind}"] = saved[f"{layer}.{theirs}.{kind}"]
    return weights


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    paths = sorted(path for path in parser.parse_args().folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        parser.error("the folder holds no JPEG image")
    original, processor = Dinov2Model.from_pretrained(REPOSITORY).eval(), AutoImageProcessor.from_pretrained(REPOSITORY)
    weights = to_timm_keys(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    model: Any = timm.create_model(
        "vit_small_patch14_dinov2_nz", pretrained=True, pretrained_cfg_overlay={"state_dict": weights}
    ).eval()

    # Each side normalises the same pixels by its own constants, at the size that the positions were stored for.
    config = timm.data.resolve_model_data_config(model)
    transform, size = timm.data.create_transform(**config), config["input_size"][1:]
    differences, largest = [], 0.0
    for path in paths:
        picture = Image.open(path).convert("RGB").resize(size, Image.Resampling.BICUBIC)
        pixels = processor(picture, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
        ours, theirs = model.forward_features(transform(picture)[None]), original(pixels).last_hidden_state
        differences.append((ours - theirs).abs().max())
        largest = max(largest, theirs.abs().max().item())
    difference = torch.stack(differences).max().item()
    print(f"{len(paths)} images at {size[0]} px; features up to {largest:.1f}; largest difference: {difference:.1e}")
    return 0 if difference < TOLERANCE else 1


if __name__ == "__main__":
    raise SystemExit(main())
