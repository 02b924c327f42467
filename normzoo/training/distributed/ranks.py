"""What the processes of one run do together. Every rank must make each of these calls."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from ...errors import UserError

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
        """Returns, for each flag, whether some rank has it set."""
        return flags if self.count == 1 else self.sum(torch.tensor(flags).float()).bool().tolist()

    def gather(self, rows: Tensor) -> Tensor:
        """Returns each rank's rows, in the order of the global batch."""
        return rows if self.count == 1 else self._accelerator.gather(rows.contiguous())

    def agree(self, value: Any) -> bool:
        return all(other == value for other in gather_object([value]))

    def all_do(self, action: Callable[[], T]) -> T:
        """Runs it on every rank. A mistake or a failing disk on one is raised on all, so that none is left waiting."""
        if self.count == 1:
            return action()
        result: Any = None
        failure: Exception | None = None
        try:
            result = action()
        except (UserError, OSError) as error:
            failure = UserError(str(error)) if isinstance(error, UserError) else error  # so that it can be pickled
        if self.any(failure is not None)[0]:
            raise next(error for error in gather_object([failure]) if error is not None)
        return result

    def first_does(self, action: Callable[[], T]) -> T:
        """Runs it on the first rank, and gives every rank the result."""
        result = self.all_do(lambda: action() if self.is_first else None)
        return gather_object([result])[0]
