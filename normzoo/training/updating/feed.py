"""Hands a trial the examples of its next step."""

import contextlib
import math
from collections.abc import Generator

from ...data.batches import Batch
from ...errors import UserError
from ...tasks.base import Examples
from ..state import TrainState


class Feed:
    def __init__(self, state: TrainState, last_step: int) -> None:
        self._state = state
        self._last_step = last_step
        self.last: Examples = {}
        self._next_step: int | None = None
        self._batches: Generator[Batch, None, None] | None = None

    def next(self) -> Examples:
        """Returns those of the state's next step, also after steps were taken back."""
        state, step = self._state, self._state.step + 1
        if self._batches is None or step != self._next_step:
            self.close()
            steps = range(step, self._last_step + 1)
            self._batches = state.batches.load(steps, state.config.data.workers, state.device)
        self._next_step = None  # in case it fails
        self.last = state.task.examples(next(self._batches), state.batches.draws(step))
        self._next_step = step + 1
        return self.last

    def next_or_nan(self) -> Examples:
        """Returns NaN images in place of an error. That stops every rank at this step, without a message each step."""
        if self._next_step is not None:
            with contextlib.suppress(UserError, OSError):  # it comes again when the step is taken again
                return self.next()
        return self.last | {"images": self.last["images"] * math.nan}

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = None
