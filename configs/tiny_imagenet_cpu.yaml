# A small ConvNeXt on the first ten classes of Tiny ImageNet, in minutes on a CPU.
# Source: ours.
# Result: 61.6% validation accuracy in 1 min 56 s on 2 cores (docs/results.md has the method).
extends: convnext_cpu.yaml
model: {patch_size: 4}
data: {name: tiny-imagenet, classes: 10}
augment: {crop: resized, min_scale: 0.35}
train: {epochs: 40, batch_size: 128}
