"""One update, from top to bottom: one that waits for its loss, and one that is only queued on the device."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..internals import full_tensor, scratch_buffers
from ..tasks.base import Examples
from .brake import Brake
from .graph import Passes
from .hardware import tensor_float32
from .muon import quick_muon
from .optimizer import clip_adaptively, set_learning_rate
from .skipping import Backup, update_skipped_if
from .state import EAGER_STEPS, TrainState


class StepStats(NamedTuple):
    step: int  # from 1
    lr: float
    loss: float
    prior_loss: float  # on the same batch
    grad_norm: float  # before clipping
    is_finite: bool  # if not, the state is as it was before the step
    was_clipped: bool


class QueuedStep(NamedTuple):
    step: int
    lr: float
    results: Tensor  # on the device: the loss, the prior's loss, the gradient norm, and whether it was skipped
    rewind: Callable[[], None]


def train_step(state: TrainState, examples: Examples, lr: float) -> StepStats:
    """Takes one optimiser step on this process's share of a batch, with one read. Every rank must call it."""
    scaler, step = state.accelerator.scaler, state.step + 1
    buffers_before = Backup(state.buffers())
    measured = compute_gradients(state, examples)
    loss, prior_loss, grad_norm = measured.tolist()

    # fp16's loss scaler overflows on purpose now and then, and skips that step. At a scale of 1 it is not to blame.
    is_usable = math.isfinite(grad_norm) or (scaler is not None and scaler.get_scale() > 1)
    is_finite = math.isfinite(loss) and is_usable
    if not is_finite or (state.spike_guard is not None and state.spike_guard.skips(loss, grad_norm)):
        buffers_before.restore(state.buffers())
        if is_finite:  # the run goes on with the next batch
            state.step = step
            if scaler is not None:
                scaler.update()
        return StepStats(step, lr, loss, prior_loss, grad_norm, is_finite, was_clipped=False)

    was_clipped = state.max_grad_norm < grad_norm < math.inf
    _update(state, lr, clipped_norm=measured[2] if was_clipped else None)
    if state.ema is not None:
        state.ema.update(step)
    return StepStats(step, lr, loss, prior_loss, grad_norm, is_finite=True, was_clipped=was_clipped)


def queue_step(state: TrainState, examples: Examples, lr: float, brake: Brake) -> QueuedStep:
    """Queues the same step without waiting. The device skips it if the brake comes on. Every rank must call it."""
    buffers_before = Backup(state.buffers())
    measured = compute_gradients(state, examples)
    loss, _, grad_norm = measured
    is_skipped = brake.is_on_after(loss, grad_norm)
    buffers_before.restore(state.buffers(), only_if=is_skipped)
    max_norm = state.max_grad_norm
    with update_skipped_if(is_skipped, state.optimizer, state.accelerator.scaler) as rewind:
        _update(state, lr, clipped_norm=grad_norm * (grad_norm > max_norm) if max_norm < math.inf else None)
    if state.ema is not None:
        state.ema.update(state.step, is_skipped)
    return QueuedStep(state.step, lr, torch.cat([measured, is_skipped[None]]), rewind)


def read_queued_steps(state: TrainState, queued: list[QueuedStep]) -> list[StepStats]:
    """Returns the steps that were applied, with one read, and takes the state back to the last of them."""
    applied = []
    for step, results in zip(queued, torch.stack([step.results for step in queued]).tolist(), strict=True):
        loss, prior_loss, grad_norm, was_skipped = results
        if was_skipped:
            state.step = step.step - 1
            step.rewind()
            break
        if state.spike_guard is not None:
            state.spike_guard.skips(loss, grad_norm)  # it does not, or the brake would have come on
        was_clipped = grad_norm > state.max_grad_norm
        applied.append(StepStats(step.step, step.lr, loss, prior_loss, grad_norm, True, was_clipped))
    return applied


def compute_gradients(state: TrainState, examples: Examples) -> Tensor:
    """Fills the gradients. Returns the global batch's loss, the prior's loss on it and the gradient norm."""
    if state.is_compilation_due:
        state.compile()
    passes, seed = functools.partial(_passes, state), functools.partial(state.seed_dropout, state.step + 1)
    seed()
    if state.graph is None or state.step < EAGER_STEPS:
        measured, state.last_inputs = passes(examples)
    else:
        measured, state.last_inputs = state.graph(passes, examples, seed)
    return measured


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


def _update(state: TrainState, lr: float, clipped_norm: Tensor | None) -> None:
    """`clipped_norm` is the gradient norm, if the gradients may need clipping."""
    config = state.config
    if clipped_norm is not None:
        nn.utils.clip_grads_with_norm_(state.parameters, state.max_grad_norm, clipped_norm)
    if config.optim.agc:  # not on the classifier, as in NFNet
        clip_adaptively(state.structure.parameters_before_output(), config.optim.agc)
    set_learning_rate(state.optimizer, lr)
    is_cpu_fp32 = (state.accelerator.device.type, config.train.precision) == ("cpu", "fp32")
    with quick_muon(state.is_sharded, in_fp32=is_cpu_fp32):
        state.optimizer.step()
    state.step += 1
