"""diffusers' DiT in a plain loop, with the size, data and optimiser of the benchmark's DiT."""

import argparse
import itertools
import os

import torch
import torchvision.datasets.cifar
from diffusers import DDPMScheduler, DiTTransformer2DModel
from diffusers.models.attention_processor import Attention, AttnProcessor

BATCH = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--bf16", "--compile", "--fused-adam", "--explicit-attention"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--log-interval", type=int, default=1)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    torchvision.datasets.cifar.check_integrity = lambda *arguments: True  # it refuses a copy in another order
    data = torchvision.datasets.CIFAR10(os.environ["NORMZOO_DATA"])
    images, labels = torch.from_numpy(data.data).to(device), torch.tensor(data.targets, device=device)

    sizes = {"num_attention_heads": 3, "attention_head_dim": 64, "num_layers": 6, "sample_size": 32, "patch_size": 4}
    model = DiTTransformer2DModel(**sizes, in_channels=3, out_channels=6, num_embeds_ada_norm=10).to(device)
    for module in model.modules():
        if args.explicit_attention and isinstance(module, Attention):
            module.set_processor(AttnProcessor())
    weights = list(model.parameters())
    average = [weight.detach().clone() for weight in weights]
    optimizer = torch.optim.AdamW(weights, 1e-4, weight_decay=0, fused=args.fused_adam or None)
    forward, scheduler = torch.compile(model) if args.compile else model, DDPMScheduler()
    for step in itertools.count(1):
        rows = torch.randint(len(images), (BATCH,), device=device)
        clean = images[rows].permute(0, 3, 1, 2) / 127.5 - 1
        clean = torch.where(torch.rand(BATCH, 1, 1, 1, device=device) < 0.5, clean.flip(-1), clean)
        noise, t = torch.randn_like(clean), torch.randint(1000, (BATCH,), device=device)
        with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
            output = forward(scheduler.add_noise(clean, noise, t), t, labels[rows]).sample
        loss = (output[:, :3].float() - noise).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(average, weights, 1e-4)
        if step % args.log_interval == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
