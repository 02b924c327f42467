import argparse
import itertools
import json
import math
import re
from collections.abc import Callable
from typing import Any

from ..config.layers import parse_overrides
from ..config.loading import config_from_defaults, load_config
from ..data.dataset import Data, load_data
from ..errors import UserError
from ..files import user_path, write_text
from ..models.description import text_table
from ..reports.figures import inspection_figure
from ..stability import inspection
from ..stability.forecast import RELIABILITY, forecast
from ..stability.lr_range import ramp
from ..terminal import say
from ..training import hardware
from ..training.resolve import Plan, is_refusal, resolve
from ..training.run_folder import FORMAT_VERSION, fresh_folder, strict
from . import at_least

MAX_VARIANTS = 16
_ROWS_BY_DEPTH = 8
# Stands in for the data where only a model is named. It is never read.
_NO_DATA = {"data.name": "imagenet", "train.steps": "1"}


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
    parser.add_argument(
        "--lr-range",
        action="store_true",
        help="also ramp the rate from 1e-5 to 10, and forecast the largest stable one",
    )
    parser.add_argument(
        "--lr-steps",
        type=at_least(20),
        default=200,
        help="the ramp's length (default: 200); each of the forecast's four runs is two fifths of it",
    )
    parser.add_argument("--out", help="a folder for inspect.json and inspect.png (default: a fresh one under runs/)")


def run(args: argparse.Namespace, overrides: list[str]) -> int:
    model_name = overrides.pop(0) if overrides and not re.match(r"-|[\w.]+=", overrides[0]) else None
    if (model_name is None) == (args.config is None):
        raise UserError(
            "Name a model first, as in `normzoo inspect vit_tiny_patch16_224_nz`, or give --config; not both."
        )
    plans, refused, has_data = _plan_variants(args, model_name, overrides)
    if args.lr_range and not has_data:
        raise UserError("--lr-range trains briefly, and needs data: add --data.name=cifar10, say, or use --config.")

    loaded: dict[str, Data] = {}
    first = next(iter(plans.values()))
    device = hardware.use_machine(first.config.train.threads or 1)
    images = args.images or min(map(inspection.affordable_images, plans.values()))
    is_quick = all(inspection.sharpness_is_quick(plan, images) for plan in plans.values())
    variants = {}
    for label, plan in plans.items():
        key = plan.config.data.model_dump_json()
        if has_data and key not in loaded:
            loaded[key] = load_data(plan.config.data)
        data = loaded.get(key)
        if data is not None and len(data.train) < max(images, plan.config.train.batch_size * args.lr_range):
            raise UserError(f"There are only {len(data.train)} training images; lower --images or train.batch_size.")
        with_sharpness = is_quick if args.sharpness is None else args.sharpness
        variants[label] = inspection.inspect_at_initialization(plan, data, args.seeds, images, with_sharpness, device)
        variants[label]["config"] = plan.config.stored() if has_data else {"model": plan.config.stored()["model"]}
        if args.lr_range and data is not None:
            variants[label]["lr_range"] = ramp(plan, data, args.lr_steps)
            variants[label]["forecast"] = forecast(plan, data, 2 * args.lr_steps // 5)

    inputs = first.config.data.name if has_data else "noise"
    say(
        f"At initialisation, on {images} images of {inputs} at {first.inputs.size} px; medians of {args.seeds} seeds.\n"
    )
    _print_tables(variants)
    for label, reason in refused.items():
        say(f"Left out {label}: {reason}")
    if args.sharpness is None and not is_quick:
        say("Sharpness would take a while for this model; add --sharpness.")
    if args.lr_range:
        say(RELIABILITY)

    out = user_path(args.out) if args.out else fresh_folder("inspect")
    out.mkdir(parents=True, exist_ok=True)
    result = {"format_version": FORMAT_VERSION, "inputs": inputs, "images": images, "seeds": args.seeds}
    write_text(out / "inspect.json", json.dumps(strict(result | {"variants": variants, "refused": refused}), indent=2))
    inspection_figure(variants).savefig(out / "inspect.png")
    say(f"Wrote {out / 'inspect.json'} and {out / 'inspect.png'}")
    return 0


def _plan_variants(
    args: argparse.Namespace, model_name: str | None, overrides: list[str]
) -> tuple[dict[str, Plan], dict[str, str], bool]:
    """The plans by label, the variants that were refused, and whether there is real data."""
    axes = []
    for comparison in args.compare:
        key, _, values = comparison.partition("=")
        if not values:
            raise UserError(f"--compare takes KEY=A,B, as in model.placement=pre,post; not {comparison!r}.")
        if key.startswith(("optim.", "train.")) and not args.lr_range:
            raise UserError(f"--compare {key} changes nothing at initialisation; it needs --lr-range.")
        axes.append([f"{key}={value.strip()}" for value in re.split(r",(?![^\[]*\])", values)])
    if math.prod(map(len, axes)) > MAX_VARIANTS:
        raise UserError(
            f"--compare makes {math.prod(map(len, axes))} variants; at most {MAX_VARIANTS} fit side by side."
        )

    plans, refused, has_data = {}, {}, True
    for settings in itertools.product(*axes):
        label = " ".join(setting.removeprefix("model.") for setting in settings)
        try:
            if model_name is None:
                config, origins = load_config(args.config, [*overrides, *settings])
            else:
                has_data = "data.name" in parse_overrides([*overrides, *settings])
                config, origins = config_from_defaults(_NO_DATA | {"model.name": model_name}, [*overrides, *settings])
            plans[label or config.model.name or "model"] = resolve(config, origins)
        except UserError as error:
            if not is_refusal(error):  # a misspelling stops everything
                raise
            refused[label] = str(error)
    if not plans:
        raise UserError(next(iter(refused.values())))
    return plans, refused, has_data


def _forecast_cell(result: dict[str, Any]) -> str:
    rate = result["largest_stable_rate"]
    return "never learned" if rate is None else f"{'' if result['failed_at'] else '≥ '}{rate:.2g}"


def _print_tables(variants: dict[str, dict[str, Any]]) -> None:
    for label, variant in variants.items():
        parts = [
            (n["site"], n["kind"], n["count"], ", ".join(n["axes"] or ()) or None, n["eps"], None)
            for n in variant["norms"]
        ]
        parts += [(g["site"], g["kind"], g["count"], None, None, g["mean"]) for g in variant["gates"]]
        say(text_table((f"Norms and gates: {label}", "kind", "count", "axes", "eps", "magnitude"), parts) + "\n")

    rows: dict[str, Callable[[dict[str, Any]], Any]] = {
        "parameters": lambda v: f"{v['parameters']:,}",
        "GFLOPs an image, forward": lambda v: v["flops_per_image"] and v["flops_per_image"] / 1e9,
        "loss": lambda v: v["loss"],
        "blocks start as the identity": lambda v: v["starts_as_identity"],
        "largest change by a block": lambda v: v["largest_block_change"],
        "sharpness": lambda v: v["sharpness"],
    }
    if any("lr_range" in variant for variant in variants.values()):
        rows["ramp: lowest loss at rate"] = lambda v: v["lr_range"]["lowest_loss_at"] or "never learned"
        rows["ramp: breaks at rate"] = lambda v: v["lr_range"]["breaks_at"] or "did not break"
        rows["forecast: largest stable rate"] = lambda v: _forecast_cell(v["forecast"])
    table = [[name, *map(read, variants.values())] for name, read in rows.items()]

    depth = max(len(variant["blocks"]) for variant in variants.values())
    shown = sorted({round(row * (depth - 1) / (_ROWS_BY_DEPTH - 1)) for row in range(_ROWS_BY_DEPTH)})
    for probe, title in (("stream_rms", "stream RMS after block"), ("grad_norm", "gradient norm of block")):
        medians = [dict(enumerate(variant["by_depth"][probe]["median"])) for variant in variants.values()]
        table += [[f"{title} {index}", *(values.get(index) for values in medians)] for index in shown]
    say(text_table(("", *variants), table) + "\n")
