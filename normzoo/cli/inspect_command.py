import argparse
import re
from pathlib import Path

from ..api.inspection import inspect
from ..errors import UserError
from .arguments import at_least, values_by_key


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "normzoo inspect (MODEL | --config FILE) [--compare KEY=A,B] [options] [--key=value ...]"
    parser.epilog = "A model name alone is fed noise; add --data.name=cifar10 for real images."
    parser.add_argument("--config", help="a YAML file, or a name from `normzoo list recipes`")
    parser.add_argument(
        "--compare",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="variants, as model.placement=pre,post; repeatable",
    )
    parser.add_argument("--seeds", type=at_least(1), default=3)
    parser.add_argument("--images", type=at_least(2), help="in the batch (default: 64, or fewer for a large model)")
    parser.add_argument("--sharpness", action=argparse.BooleanOptionalAction, help="default: where it takes seconds")
    parser.add_argument("--lr-range", action="store_true", help="also ramp the learning rate from 1e-5 to 10")
    parser.add_argument("--lr-steps", type=at_least(20), default=200, help="the ramp's length (default: 200)")
    parser.add_argument(
        "--coord-check", action="store_true", help="also check that the design scales rightly with the width"
    )
    parser.add_argument("--out", help="a folder for inspect.json and inspect.png (default: a fresh one under runs/)")


def run(args: argparse.Namespace, overrides: list[str]) -> int:
    model_name = overrides.pop(0) if overrides and not re.match(r"-|[\w.]+=", overrides[0]) else None
    if (model_name is None) == (args.config is None):
        raise UserError(
            "Name a model first, as in `normzoo inspect vit_tiny_patch16_224_nz`, or give --config; not both."
        )
    names = ("seeds", "images", "sharpness", "lr_range", "lr_steps", "coord_check", "out")
    options = {name: getattr(args, name) for name in names}
    inspect(model_name or Path(args.config), overrides, compare=values_by_key(args.compare), **options)
    return 0
