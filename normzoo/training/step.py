"""One update, from top to bottom. It never waits for the device: `Trial` reads its numbers later."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..internals import full_tensor, scratch_buffers
from ..tasks.base import Examples
from .graph import Passes
from .setup.hardware import tensor_float32
from .setup.optimizer import clip_adaptively, set_learning_rate
from .state import EAGER_STEPS, TrainState
from .updating.guards import StopFlag
from .updating.muon import quick_muon
from .updating.skipping import Backup, run_unless


class Update(NamedTuple):
    lr: float
    results: Tensor  # the loss, the prior's loss, the gradient norm, whether those are usable, and the stop flag
    rewind: Callable[[], None]  # takes back what the optimiser counted on the host, if the flag was set


def update(state: TrainState, examples: Examples, lr: float, stop: StopFlag) -> Update:
    """Takes one step on this process's share of a batch. Once `stop` is set, it changes nothing but the step count."""
    if state.is_compilation_due:
        state.compile()
    buffers_before = Backup(state.buffers)
    passes, seed = functools.partial(_passes, state), functools.partial(state.seed_dropout, state.step + 1)
    seed()
    graph = state.graph if state.step >= EAGER_STEPS else None
    measured, state.last_inputs = graph(passes, examples, seed) if graph else passes(examples)

    loss, _, grad_norm = measured
    is_finite, is_stopped = stop.judge(loss, grad_norm)
    apply = functools.partial(_apply, state, lr, grad_norm)
    rewind = run_unless(is_stopped, apply, state.optimizer, state.accelerator.scaler, buffers_before)
    state.step += 1
    if state.ema is not None:
        state.ema.update(state.step, is_stopped)
    return Update(lr, torch.cat([measured, is_finite[None], is_stopped[None]]), rewind)


def _passes(state: TrainState, examples: Examples) -> Passes:
    """Runs forward and backward. A CUDA graph may replay this, so it must neither read nor upload anything."""
    accelerator, all_inputs = state.accelerator, []
    state.optimizer.zero_grad()

    def forward(*inputs: Tensor) -> Tensor:
        all_inputs.append(inputs)  # for the probes
        with accelerator.autocast():
            return state.wrapped(*inputs)

    # Only the last microbatch's backward pass exchanges the gradients between the ranks.
    loss = torch.zeros((), device=accelerator.device)
    for index in range(state.microbatches):
        microbatch = {name: values.chunk(state.microbatches)[index] for name, values in examples.items()}
        syncing = contextlib.nullcontext() if index == state.microbatches - 1 else accelerator.no_sync(state.wrapped)
        with syncing, tensor_float32(accelerator.device), state.structure.shortcuts():
            microbatch_loss = state.task.loss(forward, microbatch) / state.microbatches
            # Gradient checkpointing runs each block again, which would update BatchNorm's statistics twice.
            with scratch_buffers(state.model) if state.config.train.grad_checkpointing else contextlib.nullcontext():
                accelerator.backward(microbatch_loss)
        loss += microbatch_loss.detach()

    accelerator.unscale_gradients()
    losses = accelerator.reduce(torch.stack([loss, state.prior.batch_loss(examples)]), "mean")
    return Passes(torch.cat([losses, full_tensor(state.gradient_norm(state.parameters))[None]]), all_inputs)


def _apply(state: TrainState, lr: float, grad_norm: Tensor) -> None:
    config, max_norm = state.config, state.max_grad_norm
    if max_norm < math.inf:  # a norm within the limit is passed as 0, or torch's ε would still shrink the gradients
        nn.utils.clip_grads_with_norm_(state.parameters, max_norm, grad_norm * (grad_norm > max_norm))
    if config.optim.agc:  # not on the classifier, as in NFNet
        clip_adaptively(state.structure.parameters_before_output(), config.optim.agc)
    set_learning_rate(state.optimizer, lr)
    is_cpu_fp32 = (state.accelerator.device.type, config.train.precision) == ("cpu", "fp32")
    with quick_muon(state.is_sharded, in_fp32=is_cpu_fp32):
        state.optimizer.step()
