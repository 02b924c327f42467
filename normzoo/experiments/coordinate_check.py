"""μP's coordinate check: do a few updates change each activation by as much at every width?"""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..data.dataset import Data
from ..data.images import DecodedImages, Split
from ..errors import UserError
from ..models.layers.norm_factory import kind_of
from ..models.layers.residual import Block, Branch
from ..stability.activations import stream_of, undisturbed
from ..stability.probes import magnitude
from ..tasks.base import Examples
from ..terminal import with_progress
from ..training.setup.plan import Plan
from ..training.state import TrainState
from ..training.trial import Trial
from .replays import brief_trial

STEPS = 4  # adaLN-Zero's zeros keep the first two updates out of its blocks
MULTIPLES = (1, 2, 4, 8)  # of the narrowest width
MAX_SLOPE = 0.35  # of log change against log width; a wrong rule gives a half or more
MAX_IMAGES = 8
OUTPUT = "output"


def check_applies(plan: Plan) -> None:
    if not plan.source.is_zoo or plan.config.model.pretrained:
        raise UserError("--coord-check builds the model at several widths, so it needs a zoo model, not pretrained.")
    if not plan.config.optim.lr:
        raise UserError("--coord-check measures what updates change, so optim.lr must be above 0.")
    if plan.config.optim.name.startswith("radam"):
        raise UserError("--coord-check sees only the first updates, and RAdam's are not yet Adam's. Check with adamw.")


def coordinate_check(plan: Plan, data: Data | None, seeds: int, images: int) -> dict[str, Any]:
    """Returns, with the config's model as the base and without a base, each site's change at each width."""
    model = plan.full_size.meta_model()
    widths = [model.small_width * multiple for multiple in MULTIPLES]
    data = data or _noise(plan, min(images, MAX_IMAGES))
    config = plan.full_size.config.updated(
        "train", batch_size=min(images, MAX_IMAGES), accumulation=1, precision="fp32"
    )
    bases = {"scaled": model.base_options(), "plain": dict.fromkeys(model.base_options(), 0)}

    cases = [(kind, width, config.seed + seed) for kind in bases for width in widths for seed in range(seeds)]
    changes = {}
    for kind, width, seed in with_progress(cases, "Checking coordinates", len(cases)):
        sized = config.updated("model", **model.sizes_at(width), **bases[kind]).model_copy(update={"seed": seed})
        changes[kind, width, seed] = _changes(brief_trial(replace(plan, config=sized), data, [sized.optim.lr] * STEPS))
    means = pd.DataFrame(changes).T.groupby(level=[0, 1]).mean(skipna=False)
    return {"widths": widths, "steps": STEPS} | {kind: _judge(means.loc[kind], widths) for kind in bases}


def _judge(changes: pd.DataFrame, widths: Sequence[int]) -> dict[str, Any]:
    """Fits each site's slope. One that never changes is left out, and one that is not finite at some width fails."""
    changes = changes.loc[:, (changes != 0).any()]
    slopes = {
        site: np.polyfit(np.log(widths), np.log(values), 1)[0]
        if values.between(0, math.inf, "neither").all()
        else math.nan
        for site, values in changes.items()
    }
    worst = max(slopes, key=lambda site: math.inf if math.isnan(slopes[site]) else abs(slopes[site]), default=None)
    return {
        "is_flat": worst is not None and bool(abs(slopes[worst]) <= MAX_SLOPE),
        "worst_site": worst,
        "slopes": {site: float(slope) for site, slope in slopes.items()},
        "changes": changes.to_dict("list"),
    }


def _changes(trial: Trial) -> dict[str, float]:
    """Returns the RMS change of each kind of activation, after some updates on one batch."""
    state, examples = trial.state, trial.state.first_examples()
    before = dict(_activations(state, examples))
    is_finite = all(trial.take_step(examples).is_finite for _ in range(STEPS))
    changes = pd.Series(
        {site: magnitude(x - before[site]).item() / x.numel() ** 0.5 for site, x in _activations(state, examples)}
    )
    by_kind = changes.groupby(lambda site: re.sub(r"\b\d+\b", "*", site), sort=False).mean(skipna=False)
    return (by_kind if is_finite else by_kind * math.nan).to_dict()


def _sites(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        if isinstance(module, Block | Branch) or kind_of(module) not in (None, "none") or name.endswith(".logits"):
            yield name, module
    yield OUTPUT, model


@torch.no_grad()
def _activations(state: TrainState, examples: Examples) -> list[tuple[str, Tensor]]:
    seen: list[tuple[str, Tensor]] = []

    def record(site: str, module: nn.Module, inputs: Any, output: Any) -> None:
        seen.append((site, stream_of(module, output)))

    with undisturbed(state.model), state.callbacks.undisturbed(), contextlib.ExitStack() as hooks:
        for site, module in _sites(state.model):
            hooks.enter_context(module.register_forward_hook(functools.partial(record, site)))
        state.task.loss(state.model, examples)
    return seen


def _noise(plan: Plan, count: int) -> Data:
    size, random = plan.inputs.size, torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (count, size, size, plan.inputs.channels), generator=random, dtype=torch.uint8)
    classes = [str(label) for label in range(plan.config.model.arguments.get("num_classes") or 10)]
    split = Split.whole(DecodedImages(pixels), np.arange(count) % len(classes))
    return Data(classes, split, split, "noise", "", None, "", "", None, [])
