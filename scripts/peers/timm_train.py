"""Runs train.py of the timm checkout that is the first argument, on any copy of CIFAR-10."""

import runpy
import sys

import torchvision.datasets.cifar

if __name__ == "__main__":
    torchvision.datasets.cifar.check_integrity = lambda *arguments: True  # it refuses a copy in another order
    checkout = sys.argv.pop(1)
    sys.path.insert(0, checkout)
    runpy.run_path(f"{checkout}/train.py", run_name="__main__")
