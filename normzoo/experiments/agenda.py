"""Which trials a comparison can run next. In whatever order they end, it asks for the same ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..reports.choice import Outcome
from .tuning import Choice, Search, tune


class TrialKey(NamedTuple):
    arm: int
    choice: Choice
    seed: int


class Agenda:
    """Follows each arm's search as far as `outcomes` go. The first of `seeds` tunes, and the others are fresh."""

    def __init__(
        self, searches: Sequence[Search], rounds: int, seeds: Sequence[int], outcomes: Mapping[TrialKey, Outcome]
    ) -> None:
        tuning_seed, *fresh = seeds
        searches = [replace(search, ladders={}) for search in searches]
        awaited = tune(searches, rounds, lambda arm, choice: outcomes.get(TrialKey(arm, choice, tuning_seed)))
        tried = [sum(map(len, search.ladders.values())) for search in searches]
        tuned = {
            arm: search
            for arm, search in enumerate(searches)
            if not (arm in awaited or (awaited and search.has_spares))
        }
        scoring = [TrialKey(arm, search.chosen, seed) for seed in fresh for arm, search in tuned.items()]

        self.tuning = [TrialKey(arm, choice, tuning_seed) for arm, choice in awaited.items()]
        self.due = self.tuning + [key for key in scoring if key not in outcomes]  # more trials wait for the first
        self.round = 1 + min((tried[arm] for arm in awaited), default=max(tried))
        self.most_left = [
            sum(key.arm == arm for key in self.due) if arm in tuned else rounds - tried[arm] + len(fresh)
            for arm in range(len(searches))
        ]
        self.over_budget = [
            TrialKey(arm, choice, tuning_seed) for arm, search in tuned.items() if (choice := search.wanted())
        ]
