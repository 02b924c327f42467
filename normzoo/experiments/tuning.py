"""Chooses the next learning rate to try, on a ladder that starts at rung 0."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..reports.choice import Outcome, Tried, best_rung, chosen_rung
from ..reports.curves import USABLE

STRIDE = 3  # rungs, until the usable ones are bracketed
BLIND_STRIDE = 4  # while nothing has learned
LOWEST_RUNG = -40
SEARCHES = ("stride", "unbroken", "near")
FAINT = 0.05  # of the loss: a gain this small may be what is left of a model far above its learning rate


class Choice(NamedTuple):
    place: int  # of the tuned key's value
    rung: int


@dataclass
class Search:
    """One arm's ladders: one for each of the tuned key's `values`."""

    values: int = 1
    lowest: int = LOWEST_RUNG
    kind: str = "stride"
    ladders: dict[int, dict[int, Outcome]] = field(default_factory=dict)  # by place

    @property
    def best(self) -> Choice:
        bests = (Choice(place, best_rung(tried)) for place, tried in self.ladders.items())
        return min(bests, key=lambda best: self.ladders[best.place][best.rung].rank)

    @property
    def chosen(self) -> Choice:
        return Choice(self.best.place, chosen_rung(self.ladders[self.best.place]))

    def wanted(self) -> Choice | None:
        """Returns the next trial: of the first value's ladder, the others' near its best, then the winner's."""
        first, last = {
            "stride": (next_rung, next_rung),
            "unbroken": (next_rung_to_best, next_rung_unbroken),
            "near": (next_rung_to_best, next_rung_to_best),
        }[self.kind]
        if (rung := first(self.ladders.get(0, {}), self.lowest)) is not None:
            return Choice(0, rung)
        for place in range(1, self.values):
            tried = self.ladders.get(place, {})
            if (rung := next_rung_nearby(tried, best_rung(self.ladders[0]), self.lowest)) is not None:
                return Choice(place, rung)
        rung = last(self.ladders[self.best.place], self.lowest)
        return None if rung is None else Choice(self.best.place, rung)

    @property
    def has_spares(self) -> bool:
        """Whether it goes on for as long as another arm does. The other searches leave no gap to fill."""
        return self.kind == "stride"

    def spare(self) -> Choice | None:
        if not self.has_spares:
            return None
        return Choice(self.best.place, spare_rung(self.ladders[self.best.place], self.lowest))


def tune(
    searches: Sequence[Search], rounds: int, outcome: Callable[[int, Choice], Outcome | None]
) -> dict[int, Choice]:
    """Gives each arm a trial a round, until all are done. An arm stops at a trial whose `outcome` is not known yet.

    Returns those trials by arm, the earliest first.
    """
    awaited: dict[int, Choice] = {}
    for _ in range(rounds):
        wanted = {arm: search.wanted() for arm, search in enumerate(searches) if arm not in awaited}
        if not any(wanted.values()):
            break
        choices = {arm: choice for arm, own in wanted.items() if (choice := own or searches[arm].spare())}
        for arm, choice in choices.items():
            if (known := outcome(arm, choice)) is None:
                awaited[arm] = choice
            else:
                searches[arm].ladders.setdefault(choice.place, {})[choice.rung] = known
    return awaited


def next_rung(tried: Tried, lowest: int) -> int | None:
    """Returns None once the best has a tried neighbour on each side, and the usable range's upper edge is known.

    It looks below first: above the best, losses are noisy enough to feign an optimum.
    """
    if not tried:
        return 0
    low, high, best = min(tried), max(tried), best_rung(tried)
    if not tried[best].gain:
        may_rise = not tried[high].diverged and (high < -low or low == lowest)
        return high + BLIND_STRIDE if may_rise else max(low - BLIND_STRIDE, lowest) if low > lowest else None
    if _is_usable(tried, low) and low > lowest:
        return max(low - STRIDE, lowest)
    if _is_usable(tried, high):
        return high + STRIDE
    if tried[best].gain < FAINT * tried[best].loss and low > max(-2 * STRIDE, lowest):
        return max(low - BLIND_STRIDE, lowest)
    rung = _beside_best(tried)
    return _on_edge(tried, direction=1) if rung is None else rung


def next_rung_to_best(tried: Tried, lowest: int) -> int | None:
    """Walks from rung 0 until the best has a tried neighbour on each side. It strides only while little is learned."""
    best = tried[best_rung(tried)] if tried else None
    if best is None or best.gain < FAINT * best.loss:
        return next_rung(tried, lowest)
    return next_rung_nearby(tried, 0, lowest)


def next_rung_unbroken(tried: Tried, lowest: int) -> int | None:
    """Returns None once the ladder has no gap, and ends in a rung beyond the usable ones on each side."""
    low, high, best = min(tried), max(tried), best_rung(tried)
    if not tried[best].gain:
        return None
    rungs = [rung for rung in range(low, high) if rung not in tried]
    rungs += [low - 1] * (_is_usable(tried, low) and low > lowest) + [high + 1] * _is_usable(tried, high)
    return min(rungs, key=lambda rung: abs(rung - best), default=None)


def next_rung_nearby(tried: Tried, start: int, lowest: int) -> int | None:
    """Walks from `start`, which is near the best, until the best has a tried neighbour on each side."""
    if not tried:
        return start
    best = best_rung(tried)
    return next((rung for rung in (best - 1, best + 1) if rung not in tried and rung >= lowest), None)


def spare_rung(tried: Tried, lowest: int) -> int:
    """Returns a rung for an arm that is done before the others: on the lower edge, or else as near the best as any."""
    best, rung = best_rung(tried), _on_edge(tried, direction=-1)
    nearest = (best + sign * distance for distance in itertools.count(1) for sign in (1, -1))
    return next(rung for rung in nearest if rung not in tried and rung >= lowest) if rung is None else rung


def _is_usable(tried: Tried, rung: int) -> bool:
    return tried[rung].gain >= USABLE * tried[best_rung(tried)].gain


def _beside_best(tried: Tried) -> int | None:
    best = best_rung(tried)
    neighbours = [max((r for r in tried if r < best), default=best), min((r for r in tried if r > best), default=best)]
    side = min((rung for rung in neighbours if abs(rung - best) > 1), key=lambda rung: tried[rung].loss, default=None)
    return None if side is None else best + int((side - best) / 2)


def _on_edge(tried: Tried, direction: int) -> int | None:
    """Returns the middle of the gap between the last usable rung and the first that is not, if there is a gap."""
    outwards = sorted((rung for rung in tried if (rung - best_rung(tried)) * direction >= 0), reverse=direction < 0)
    for inner, outer in itertools.pairwise(outwards):
        if not _is_usable(tried, outer):
            return inner + int((outer - inner) / 2) if abs(outer - inner) > 1 else None
    return None
