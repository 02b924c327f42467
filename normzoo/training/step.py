"""One update, from top to bottom."""

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..internals import full_tensor, scratch_buffers
from ..tasks.base import Examples
from .hardware import tensor_float32
from .optimizer import clip_adaptively, orthogonalizing_in_fp32, set_learning_rate
from .state import TrainState


class StepStats(NamedTuple):
    step: int  # from 1
    lr: float
    loss: float
    prior_loss: float  # on the same batch
    grad_norm: float  # before clipping
    is_finite: bool  # if not, the state is as it was before the step
    was_clipped: bool


def train_step(state: TrainState, examples: Examples, lr: float) -> StepStats:
    """Takes one optimiser step on this process's share of a batch. Every rank must call it."""
    accelerator, config, step = state.accelerator, state.config, state.step + 1
    if state.is_compilation_due:
        state.compile()
    state.seed_dropout(step)
    state.optimizer.zero_grad()
    statistics_before = [buffer.clone() for buffer in state.running_statistics]
    state.last_inputs = []

    def forward(*inputs: Tensor) -> Tensor:
        state.last_inputs.append(inputs)  # for the probes
        with accelerator.autocast():
            return state.wrapped(*inputs)

    # Gradients, a microbatch at a time. Only the last one's backward pass exchanges them between the ranks.
    loss = torch.zeros((), device=accelerator.device)
    for index in range(state.microbatches):
        microbatch = {name: values.chunk(state.microbatches)[index] for name, values in examples.items()}
        syncing = contextlib.nullcontext() if index == state.microbatches - 1 else accelerator.no_sync(state.wrapped)
        with syncing, tensor_float32(accelerator.device), state.structure.shortcuts():
            microbatch_loss = state.task.loss(forward, microbatch) / state.microbatches
            # Gradient checkpointing runs each block again, which would update BatchNorm's statistics twice.
            with scratch_buffers(state.model) if config.train.grad_checkpointing else contextlib.nullcontext():
                accelerator.backward(microbatch_loss)
        loss += microbatch_loss.detach()

    # The step's one read from the device.
    accelerator.unscale_gradients()
    parameters = [parameter for parameter in state.model.parameters() if parameter.grad is not None]
    norm = state.gradient_norm(parameters)
    losses = accelerator.reduce(torch.stack([loss, state.prior.batch_loss(examples)]), "mean")
    mean_loss, prior_loss, grad_norm = torch.cat([losses, full_tensor(norm)[None]]).tolist()

    # fp16's loss scaler overflows on purpose now and then, and skips that step. At a scale of 1 it is not to blame.
    is_usable = math.isfinite(grad_norm) or (accelerator.scaler is not None and accelerator.scaler.get_scale() > 1)
    is_finite = math.isfinite(mean_loss) and is_usable
    if not is_finite or (state.spike_guard is not None and state.spike_guard.skips(mean_loss, grad_norm)):
        for buffer, before in zip(state.running_statistics, statistics_before, strict=True):
            buffer.copy_(before)
        if is_finite:  # the run goes on with the next batch
            state.step = step
            if accelerator.scaler is not None:
                accelerator.scaler.update()
        return StepStats(step, lr, mean_loss, prior_loss, grad_norm, is_finite, was_clipped=False)

    max_norm = config.optim.clip_grad or math.inf
    was_clipped = max_norm < grad_norm < math.inf
    if was_clipped:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    if config.optim.agc:  # not on the classifier, as in NFNet
        clip_adaptively(state.structure.parameters_before_output(), config.optim.agc)
    set_learning_rate(state.optimizer, lr)
    is_cpu_fp32 = (accelerator.device.type, config.train.precision) == ("cpu", "fp32")
    with orthogonalizing_in_fp32() if is_cpu_fp32 else contextlib.nullcontext():
        state.optimizer.step()
    if state.ema is not None:
        state.ema.update(step)
    state.step = step
    return StepStats(step, lr, mean_loss, prior_loss, grad_norm, is_finite=True, was_clipped=was_clipped)
