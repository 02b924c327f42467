"""Keeps a study's choices off the test set, and finds that set for its last scores."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from ..config.schema import DataConfig
from ..data.dataset import DEFAULT_HOLDOUT
from ..data.images import NoLabelsError
from ..data.sources.listing import is_test
from ..errors import UserError
from ..training.setup.plan import Plan

SplitOf = Callable[[DataConfig], str]  # the name of the split that a config validates on


def for_comparison(plan: Plan) -> Plan:
    data = plan.config.data
    if data.val_split and is_test(data.val_split):
        raise UserError(f"data.val_split is {data.val_split}, but a comparison never tunes on the test set. Unset it.")
    return plan if data.holdout or data.val_split else _holding_out(plan)


def for_sweep(plan: Plan, held_out: bool | None, split_of: SplitOf | None) -> Plan:
    """Holds images out if the config chose none and would get the test set, or as the folder's trials `held_out`."""
    data = plan.config.data
    if data.holdout or data.val_split or "data.holdout" in plan.origins.of_key:
        return plan
    return _holding_out(plan) if (split_of and is_test(split_of(data)) if held_out is None else held_out) else plan


def _holding_out(plan: Plan) -> Plan:
    return replace(plan, config=plan.config.updated("data", holdout=DEFAULT_HOLDOUT))


def overrides_for_test(data: DataConfig, split_of: SplitOf) -> list[str]:
    """Returns those for the whole split called test; or else for the validation split, if nothing was tuned on it."""
    whole, words = {"holdout": None, "val_size": None}, ["--data.holdout=none", "--data.val_size=none"]
    try:
        with contextlib.suppress(NoLabelsError):
            split_of(data.model_copy(update=whole | {"val_split": "test"}))
            return [*words, "--data.val_split=test"]
    except UserError as error:
        if not str(error).startswith("data.val_split:"):
            raise
    if data.val_split or split_of(data.model_copy(update=whole)) == "holdout":
        raise UserError(f"--test: {data.name} has no labelled split besides those that train and tune.")
    return words
