"""Says how often a support-vector classifier sees the digit that a DiT was asked to draw.

normzoo sample RUN --count 1000 --out FOLDER
python scripts/judge_digits.py FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*-[0-9].png"))
    if not paths:
        parser.error("the folder holds no samples")
    samples = np.stack([np.asarray(Image.open(path).convert("L")).ravel() * (16 / 255) for path in paths])
    asked = np.array([int(path.stem[-1]) for path in paths])

    # The judge learns from the validation fifth, which the DiT never trained on.
    digits = load_digits()
    judge = SVC().fit(digits.data[::5], digits.target[::5])
    is_training = np.arange(len(digits.target)) % 5 > 0
    print(f"agreement on {len(paths)} samples: {judge.score(samples, asked):.1%}")
    print(
        f"accuracy on the real training digits: {judge.score(digits.data[is_training], digits.target[is_training]):.1%}"
    )


if __name__ == "__main__":
    main()
