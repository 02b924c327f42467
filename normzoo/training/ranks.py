"""What the processes of one run do together. Every rank must make each of these calls."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from ..errors import UserError

T = TypeVar("T")


class Ranks:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self.count: int = accelerator.num_processes
        self.index: int = accelerator.process_index
        self.is_first = self.index == 0

    def sum(self, values: Tensor) -> Tensor:
        if self.count == 1:
            return values
        return self._accelerator.reduce(values.to(self._accelerator.device), "sum").cpu()

    def any(self, *flags: bool) -> Sequence[bool]:
        """For each flag, whether some rank has it set."""
        return flags if self.count == 1 else self.sum(torch.tensor(flags).float()).bool().tolist()

    def gather(self, rows: Tensor) -> Tensor:
        """Each rank's rows, in the order of the global batch."""
        return rows if self.count == 1 else self._accelerator.gather(rows.contiguous())

    def agree(self, value: Any) -> bool:
        return all(other == value for other in gather_object([value]))

    def first_does(self, action: Callable[[], T]) -> T:
        """Every rank gets the result, or the error, so that none is left waiting."""
        if self.count == 1:
            return action()
        try:
            outcome: Any = action() if self.is_first else None
        except (UserError, OSError) as error:
            outcome = UserError(str(error)) if isinstance(error, UserError) else error
        outcome = gather_object([outcome])[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
