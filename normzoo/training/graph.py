"""Replays an update's forward and backward passes as a CUDA graph: the same kernels, with no Python between them."""

import contextlib
import functools
import gc
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import SettingError
from ..tasks.base import Examples
from ..terminal import say
from .updating.skipping import Backup

CHECKED_REPLAYS = 3
_GRADIENT_TOLERANCE = 0.02  # some backward kernels add in any order, and in bf16; a forward pass repeats exactly
_MEMORY_MARGIN = 1.25


class Passes(NamedTuple):
    measured: Tensor  # the loss, the prior's loss and the gradient norm
    inputs: list[tuple[Tensor, ...]]  # the model's arguments in each microbatch


class UnfitError(Exception):
    """Says why the passes cannot be a graph."""


@functools.cache  # cuBLAS keeps a workspace for each stream
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CudaGraph:
    def __init__(self) -> None:
        self._graph, self._stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
        self._waits: list[str] = []
        self.replay = self._graph.replay

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Runs eager code on the capture's stream, and notes its waits: a capture that meets one breaks CUDA."""
        gc.collect()  # an earlier run's graph must not be destroyed during a capture
        torch.cuda.empty_cache()
        mode = torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(torch.cuda.current_stream())
        with warnings.catch_warnings(record=True, action="always") as caught, torch.cuda.stream(self._stream):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._waits = [f"{w.filename}:{w.lineno}" for w in caught or () if "called a synchronizing" in str(w.message)]

    def capture(self, function: Callable[[], Passes]) -> Passes:
        """Returns the tensors that each replay fills."""
        if self._waits:
            raise UnfitError(f"the host waits for the GPU at {self._waits[0]}")
        activations = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if torch.cuda.mem_get_info()[0] < _MEMORY_MARGIN * activations:
            raise UnfitError("the GPU has no room for a second copy of the activations")
        try:
            # A loader's thread may pin memory meanwhile.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                return function()
        except RuntimeError as error:
            cause = str(error.__context__ or error).splitlines()[0].rstrip(".")
            raise SettingError("train.graph", f"the capture failed ({cause}). Set it to false") from error


class GraphedPasses:
    """A graph freezes whatever Python decided, so it is trusted only once its replays have matched eager passes."""

    def __init__(self, model: nn.Module, buffers: Callable[[], list[Tensor]]) -> None:
        self._model, self._parameters, self._buffers = model, list(model.parameters()), buffers
        self._graph: CudaGraph | None = None
        self._is_warm = self._is_unfit = False
        self._matches = 0

    @property
    def is_trusted(self) -> bool:
        return self._matches == CHECKED_REPLAYS

    def __call__(self, passes: Callable[[Examples], Passes], examples: Examples, seed: Callable[[], None]) -> Passes:
        """Does what `passes(examples)` does. `seed` sets the generators as they are now."""
        if self.is_trusted:
            return self._replay(examples)
        if self._is_warm and not self._is_unfit:
            return self._checked(passes, examples, seed)
        self._is_warm = True  # this pass compiles, and lets cuDNN choose its kernels
        return passes(examples)

    def _replay(self, examples: Examples) -> Passes:
        assert self._graph is not None
        for name, values in examples.items():
            self._examples[name].copy_(values)
        self._graph.replay()
        self._set_gradients(self._gradients)
        return self._result._replace(measured=self._result.measured.clone())

    def _set_gradients(self, gradients: list[Tensor | None]) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    def _checked(self, passes: Callable[[Examples], Passes], examples: Examples, seed: Callable[[], None]) -> Passes:
        """Takes the eager passes, and tries a replay from the same state, which leaves no trace."""
        graph, at_start, on_host = self._graph or CudaGraph(), Backup(self._buffers), _host_state(self._model)
        with contextlib.nullcontext() if self._graph else graph.rehearsing():
            result = passes(examples)
        if not result.measured.isfinite().all():
            return result
        gradients, at_end = [parameter.grad for parameter in self._parameters], Backup(self._buffers)
        expected = self._outcome(result)
        try:
            _check_unchanged(on_host, _host_state(self._model))
            if self._graph is None:
                self._examples = {name: values.clone() for name, values in examples.items()}
                self._result, self._graph = graph.capture(lambda: passes(self._examples)), graph
                self._gradients = [parameter.grad for parameter in self._parameters]
            at_start.restore()
            seed()
            _check_match(expected, self._outcome(self._replay(examples)))
            self._matches += 1
        except UnfitError as error:
            say(f"Note: the run goes on without a CUDA graph, because {error}.")
            self._is_unfit, self._graph, self._gradients, self._result = True, None, [], result
        at_end.restore()
        self._set_gradients(gradients)
        return result

    def _outcome(self, result: Passes) -> dict[str, Tensor]:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        parts = {"loss": [result.measured[:1]], "buffers": self._buffers(), "gradients": gradients}
        return {name: torch.cat([x.flatten().float() for x in tensors]) for name, tensors in parts.items() if tensors}


def _host_state(model: nn.Module) -> dict[str, Any]:
    """Returns what a replay would not update: the modules' attributes, and the host's generators."""
    state: dict[str, Any] = {
        "Python's random state": hash(random.getstate()[1]),
        "numpy's random state": hash(pickle.dumps(np.random.get_state())),
    }
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            state[f"{prefix}.{name}".lstrip(".")] = len(value) if isinstance(value, list | dict | set) else value
    return state


def _check_unchanged(before: dict[str, Any], after: dict[str, Any]) -> None:
    for name, value in after.items():
        old = before.get(name)
        if old is not value and not (
            isinstance(value, int | float | str) and type(old) is type(value) and old == value
        ):
            raise UnfitError(f"each pass changes {name}, which a graph would freeze")


def _check_match(eager: dict[str, Tensor], replayed: dict[str, Tensor]) -> None:
    for name, expected in eager.items():
        tolerance, got = _GRADIENT_TOLERANCE if name == "gradients" else 0, replayed[name]
        if got.shape != expected.shape or not (got - expected).norm() <= tolerance * expected.norm():
            raise UnfitError(f"a replay did not repeat the {name} of the eager pass")
