"""Loads google/vit-base-patch16-224 into vit_base_patch16_224_nz and compares their predictions.

    pip install transformers
    python scripts/check_google_vit.py FOLDER

FOLDER holds ImageNet images and a labels.tsv, with a file name and a class index on each line.
The model is downloaded from the Hugging Face hub. Exits 1 if any prediction differs.
"""

import argparse
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from torchvision.transforms.functional import to_tensor
from transformers import ViTForImageClassification

import normzoo  # noqa: F401

REPOSITORY = "google/vit-base-patch16-224"
BLOCK_PARTS = {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "attn.proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def to_timm_keys(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {"cls_token": saved["vit.embeddings.cls_token"], "pos_embed": saved["vit.embeddings.position_embeddings"]}
    for kind in ("weight", "bias"):
        weights[f"patch_embed.proj.{kind}"] = saved[f"vit.embeddings.patch_embeddings.projection.{kind}"]
        weights[f"norm.{kind}"] = saved[f"vit.layernorm.{kind}"]
        weights[f"head.{kind}"] = saved[f"classifier.{kind}"]
        for index in range(12):
            layer = f"vit.encoder.layer.{index}"
            qkv = [saved[f"{layer}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
            weights[f"blocks.{index}.attn.qkv.{kind}"] = torch.cat(qkv)
            for ours, theirs in BLOCK_PARTS.items():
                weights[f"blocks.{index}.{ours}.{kind}"] = saved[f"{layer}.{theirs}.{kind}"]
    return weights


def read_images(folder: Path) -> tuple[Tensor, Tensor]:
    rows = [line.split("\t") for line in (folder / "labels.tsv").read_text().splitlines()]
    rows = [row for row in rows if len(row) > 1 and row[1].isdigit()]
    pictures = [
        Image.open(folder / row[0]).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR) for row in rows
    ]
    return torch.stack([to_tensor(picture) * 2 - 1 for picture in pictures]), torch.tensor(
        [int(row[1]) for row in rows]
    )


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    images, labels = read_images(parser.parse_args().folder)
    original = ViTForImageClassification.from_pretrained(REPOSITORY).eval()
    weights = to_timm_keys(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    model = timm.create_model(
        "vit_base_patch16_224_nz",
        pretrained=True,
        pretrained_cfg_overlay={"state_dict": weights},
        norm_eps=original.config.layer_norm_eps,
    ).eval()
    ours, theirs = model(images), original(images).logits
    same = int((ours.argmax(1) == theirs.argmax(1)).sum())
    print(f"same prediction: {same} of {len(labels)}; largest logit difference: {(ours - theirs).abs().max():.1e}")
    print(f"correct: {int((ours.argmax(1) == labels).sum())} of {len(labels)}")
    return 0 if same == len(labels) else 1


if __name__ == "__main__":
    raise SystemExit(main())
