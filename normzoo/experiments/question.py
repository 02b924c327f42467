"""What a comparison is asked: its arms, what to tune, and with how many trials."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..config.layers import Layer, as_overrides, parse_overrides
from ..config.loading import load_config
from ..config.schema import ALTERNATIVES, Config
from ..data.sources.listing import split_word
from ..errors import UserError
from ..reports.verdicts import MIN_SEEDS
from ..runs.comparison import Comparison
from ..runs.results import CHOOSE_VALIDATION_IMAGES

TUNING_TRIALS = 9  # an arm, by default
TRIALS_PER_TUNED_VALUE = 4
HOLDOUT = 0.1
MAX_ARMS = 28
_LEAST_TUNING = 3
_CHOSEN_HERE = ("optim.lr", "seed", "out")


@dataclass(frozen=True)
class Question:
    config: str
    fixed: Layer  # the overrides of every trial
    first_lr: Layer  # the override of where the ladders start, if there is one
    arms: list[Layer]
    tuned_values: list[Layer]
    seed: int  # of the tuning; the fresh ones follow it
    seeds: int
    budget: int  # trials an arm
    margin: float | None
    baseline: str | None
    names: Mapping[str, str]

    @property
    def varied(self) -> list[str]:
        return list(dict.fromkeys(key for arm in self.arms for key in arm))

    def record(self) -> Comparison:
        tuned = next(iter(self.tuned_values[0]), None)
        first_lr, _ = self.learning_rates({})
        return Comparison(self.seed, self.varied, tuned, self.margin, self.baseline, dict(self.names), first_lr)

    def learning_rates(self, arm: Layer) -> tuple[float, float]:
        """Returns where an arm's ladder starts, and its `min_lr`."""
        optim = load_config(self.config, as_overrides(self.fixed | self.first_lr | arm))[0].optim
        if not optim.lr:
            raise UserError("The ladder of learning rates starts at optim.lr, so that must be above 0.")
        return optim.lr, optim.min_lr


def ask(
    config: str,
    vary: Mapping[str, Sequence[str]],
    tune: Mapping[str, Sequence[str]],
    overrides: Sequence[str],
    seeds: int,
    budget: int | None,
    margin: float | None,
    baseline: str | None,
    names: Mapping[str, str],
) -> Question:
    """Checks a question, and settles its defaults."""
    if not vary or len(tune) > 1:
        raise UserError("Give --vary KEY=A,B for what to compare, and --tune for one key at most.")
    if (count := math.prod(map(len, vary.values()))) > MAX_ARMS:
        raise UserError(f"--vary makes {count} arms, and a comparison takes at most {MAX_ARMS}.")
    arms, tuned_values, fixed = _combinations("--vary", vary), _combinations("--tune", tune), parse_overrides(overrides)
    for group in (*ALTERNATIVES, *((key,) for key in tuned_values[0])):
        if arms[0].keys() & set(group) and tuned_values[0].keys() & set(group):
            raise UserError(f"{group[0]} cannot be both varied and tuned.")
    if keys := [key for key in CHOOSE_VALIDATION_IMAGES if key in arms[0]]:
        raise UserError(f"--vary cannot take {keys[0]}: the arms would be scored on different images. Use a sweep.")
    if any(key.startswith(("data.", "preset")) for key in tuned_values[0]):
        raise UserError("--tune takes one setting of the model or its training, and no preset or data key.")

    if seeds < MIN_SEEDS:
        raise UserError(f"A verdict needs at least {MIN_SEEDS} fresh seeds, not {seeds}.")
    if margin is not None and not 0 <= margin < math.inf:
        raise UserError(f"The margin is a difference of losses, of 0 or more; not {margin}.")
    least = seeds + _LEAST_TUNING * len(tuned_values)
    if budget is None:
        budget = seeds + TUNING_TRIALS + TRIALS_PER_TUNED_VALUE * (len(tuned_values) - 1)
    elif budget < least:
        raise UserError(f"The budget is in trials an arm, with the {seeds} fresh seeds, and must be at least {least}.")

    base = load_config(config, overrides)[0]
    first_lr = {key: value for key, value in fixed.items() if key == "optim.lr"}
    fixed = {key: value for key, value in fixed.items() if key not in _CHOSEN_HERE} | _holdout(base)
    return Question(config, fixed, first_lr, arms, tuned_values, base.seed, seeds, budget, margin, baseline, names)


def _combinations(option: str, values: Mapping[str, Sequence[str]]) -> list[Layer]:
    for key, own in values.items():
        if not own:
            raise UserError(f"{option} takes KEY=A,B, as in model.norm=layernorm,dyt; {key!r} has no values.")
        if len(set(own)) < len(own):
            raise UserError(f"{option} {key} has a value twice.")
    settings = itertools.product(*([f"--{key}={value}" for value in own] for key, own in values.items()))
    layers = [parse_overrides(words, option) for words in settings]
    if chosen := [key for key in layers[0] if key in _CHOSEN_HERE]:
        raise UserError(f"{option} cannot take {chosen[0]}: the comparison chooses that itself.")
    return layers


def _holdout(config: Config) -> Layer:
    """Returns the override that keeps the tuning off the test set, unless the config names other images."""
    data = config.data
    if data.val_split and split_word(data.val_split.rstrip("/").rpartition("/")[2]) == "test":
        raise UserError(f"data.val_split is {data.val_split}, but a comparison never tunes on the test set. Unset it.")
    return {} if data.holdout or data.val_split else {"data.holdout": str(HOLDOUT)}
