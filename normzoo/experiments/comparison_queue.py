"""Hands out each of a comparison's trials as soon as the results that it depends on are in."""

from collections.abc import Mapping
from typing import Protocol

from ..errors import UserError
from ..reports.choice import Outcome
from .agenda import Agenda, TrialKey
from .sweeps.planning import Trial


class Planner(Protocol):
    def agenda(self, outcomes: Mapping[TrialKey, Outcome]) -> Agenda: ...

    def prepare(self, keys: list[TrialKey]) -> list[Trial]: ...

    def outcome(self, trial: Trial) -> Outcome | None: ...


class ComparisonQueue:
    """Creating it reads the trials that have ended."""

    is_open_ended = True

    def __init__(self, planner: Planner) -> None:
        self.error: UserError | None = None  # kept until the running trials have ended
        self._planner = planner
        self._trials: dict[TrialKey, Trial] = {}
        self._outcomes: dict[TrialKey, Outcome] = {}
        self._taken = set[TrialKey]()
        self._is_halted = False
        self.agenda = planner.agenda(self._outcomes)
        while any(key not in self._trials for key in self.agenda.due):
            self._plan_due()

    def take(self) -> Trial | None:
        try:
            key = None if self._is_halted else self._first_to_run()
        except UserError as error:
            key, self.error, self._is_halted = None, error, True
        if key is None:
            return None
        self._taken.add(key)
        return self._trials[key]

    def ended(self, trial: Trial, status: str) -> None:
        key = next(key for key in self._taken if self._trials[key].folder.path == trial.folder.path)
        # Mending an arm that cannot be tuned may well need a new folder, so more trials would be wasted.
        self._is_halted |= status == "crashed" and key in self.agenda.tuning
        self._read([key])

    def steps_ahead(self) -> list[int]:
        steps = {key.arm: trial.steps for key, trial in self._trials.items()}
        taken = [key.arm for key in self.agenda.due if key in self._taken]
        return [steps[arm] for arm, most in enumerate(self.agenda.most_left) for _ in range(most - taken.count(arm))]

    def _first_to_run(self) -> TrialKey | None:
        while key := next((key for key in self.agenda.due if key not in self._taken), None):
            if key in self._trials:
                return key
            self._plan_due()
        return None

    def _plan_due(self) -> None:
        """Plans the running trials too, or the plan would clear the record of one that has yet to write a file."""
        due = self.agenda.due
        self._trials |= dict(zip(due, self._planner.prepare(due), strict=True))
        self._read([key for key in due if key not in self._taken])

    def _read(self, keys: list[TrialKey]) -> None:
        self._outcomes |= {key: outcome for key in keys if (outcome := self._planner.outcome(self._trials[key]))}
        self.agenda = self._planner.agenda(self._outcomes)
