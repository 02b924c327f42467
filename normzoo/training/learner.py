"""The model, optimiser and moving average, and one update of them."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from ..config.schema import Config
from ..data.batches import TrainBatches
from ..data.draws import generator
from ..errors import UserError
from ..models.discovery import batch_norms
from ..models.layers.norms import ActNorm
from ..models.vit import VisionTransformer
from ..stability.outcome import Prior
from ..stability.probes import scratch_buffers, whole
from ..tasks.base import Examples, Task
from . import hardware, launcher, sharding
from .ema import Ema
from .optimizer import adopt_saved_groups, create_optimizer, orthogonalizing_in_fp32, set_learning_rate
from .passes import count_passes
from .ranks import Ranks

# A run shows its speed before it pauses to compile. Fixed by step, so that a resumed run does the same.
EAGER_STEPS = 3


class Update(NamedTuple):
    loss: float
    prior_loss: float  # on the same batch
    grad_norm: float  # before clipping
    is_finite: bool  # if not, the weights and running statistics were left as they were
    was_clipped: bool


class Learner:
    def __init__(
        self, model: Any, task: Task, prior: Prior, config: Config, accelerator: Accelerator, batches: TrainBatches
    ) -> None:
        self.task = task
        self.prior = prior
        self.config = config
        self.accelerator = accelerator
        self.ranks = Ranks(accelerator)
        self.is_sharded = launcher.asks_for_fsdp()
        self.model = _with_synchronized_statistics(model, accelerator).to(accelerator.device).train()
        if config.train.grad_checkpointing:
            model.set_grad_checkpointing()
        self._awaits_compilation = bool(config.train.compile)
        self.compile_key = repr((config.model, config.train))
        self.passes = count_passes(self.model, config.train, batches.rows.stop - batches.rows.start)
        if not self.ranks.agree(self.passes):  # machines with different numbers of cores
            self.passes = config.train.accumulation
        self._initialize_actnorms(batches)
        if self.is_sharded:
            sharding.shard(self.model, accelerator.device, launcher.reshards_after_forward())
            self.wrapped, self.optimizer = self.model, create_optimizer(self.model, config.optim)
        else:
            self.wrapped, self.optimizer = accelerator.prepare(self.model, create_optimizer(self.model, config.optim))
            # Autocast is applied in `_forward`, so that the model itself still runs in fp32 for the sharpness.
            accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        self.last_inputs: list[tuple[Tensor, ...]] = []  # the model's arguments in each pass of the last update
        self._statistics = [buffer for module in batch_norms(self.model) for buffer in module.buffers()]
        self.ema = Ema(self.model, config.train.ema) if config.train.ema else None

    @torch.no_grad()
    def _initialize_actnorms(self, batches: TrainBatches) -> None:
        """From the whole first batch, however it is split. FSDP would also discard what a forward pass writes."""
        if not any(isinstance(module, ActNorm) for module in self.model.modules()):
            return
        scratch = copy.deepcopy(self.model)
        (batch,) = batches.load([1], 0, self.accelerator.device)
        self._seed(1)
        with self.accelerator.autocast():
            self.task.loss(scratch, self.task.examples(batch, batches.draws(1)))
        for own, initialized in zip(self.model.modules(), scratch.modules(), strict=True):
            if isinstance(own, ActNorm):
                own.load_state_dict(initialized.state_dict())

    def _seed(self, step: int) -> None:
        """Dropout and drop path draw from torch's generator, so a resumed run needs no saved random state."""
        torch.manual_seed(int(generator(self.config.seed, step, f"model {self.ranks.index}").integers(2**63)))

    def compiles_at(self, step: int) -> bool:
        return self._awaits_compilation and step > EAGER_STEPS

    def _forward(self, *inputs: Tensor) -> Tensor:
        self.last_inputs.append(inputs)
        with self.accelerator.autocast():
            return self.wrapped(*inputs)

    def _counting_batches_once(self) -> contextlib.AbstractContextManager[None]:
        """Gradient checkpointing runs each block again, which would update BatchNorm's statistics twice."""
        return scratch_buffers(self.model) if self.config.train.grad_checkpointing else contextlib.nullcontext()

    @contextlib.contextmanager
    def _shortcuts(self) -> Iterator[None]:
        """For updates only: probes and validation see the whole model, in true fp32."""
        is_vit = isinstance(self.model, VisionTransformer)
        with hardware.tensor_float32(), self.model.skipping_unread_tokens() if is_vit else contextlib.nullcontext():
            yield

    def update(self, step: int, examples: Examples, lr: float) -> Update:
        accelerator, passes = self.accelerator, self.passes
        if self.compiles_at(step):
            from .compiling import compile_blocks  # the compiler is slow to import

            compile_blocks(self.model, self.compile_key)
            self._awaits_compilation = False
        self._seed(step)
        self.optimizer.zero_grad()
        self.last_inputs = []
        statistics = [buffer.clone() for buffer in self._statistics]
        loss = torch.zeros((), device=accelerator.device)
        for index in range(passes):
            part = {name: values.chunk(passes)[index] for name, values in examples.items()}
            is_last = index == passes - 1
            with contextlib.nullcontext() if is_last else accelerator.no_sync(self.wrapped), self._shortcuts():
                part_loss = self.task.loss(self._forward, part) / passes
                with self._counting_batches_once():
                    accelerator.backward(part_loss)
            loss += part_loss.detach()

        accelerator.unscale_gradients()
        parameters = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        losses = accelerator.reduce(torch.stack([loss, self.prior.batch_loss(examples)]), "mean")
        mean_loss, prior_loss, grad_norm = torch.cat([losses, whole(norm)[None]]).tolist()
        is_finite = math.isfinite(mean_loss) and (math.isfinite(grad_norm) or self._may_be_scalers_overflow())
        limit = self.config.optim.clip_grad or math.inf
        is_clipped = is_finite and limit < grad_norm < math.inf
        if is_clipped:
            nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        if is_finite:
            set_learning_rate(self.optimizer, lr)
            is_cpu_fp32 = (accelerator.device.type, self.config.train.precision) == ("cpu", "fp32")
            with orthogonalizing_in_fp32() if is_cpu_fp32 else contextlib.nullcontext():
                self.optimizer.step()
            if self.ema is not None:
                self.ema.update(step)
        elif statistics:
            torch._foreach_copy_(self._statistics, statistics)
        return Update(mean_loss, prior_loss, grad_norm, is_finite, is_clipped)

    def _may_be_scalers_overflow(self) -> bool:
        """fp16's loss scaler overflows on purpose now and then, and skips that step itself. At 1 it is not to blame."""
        return self.accelerator.scaler is not None and self.accelerator.scaler.get_scale() > 1

    def weights(self, averaged: bool = False) -> dict[str, Tensor]:
        """Whole. As with `state`, every rank must ask."""
        state = self.ema.state if averaged and self.ema is not None else self.model.state_dict()
        return sharding.gathered(state) if self.is_sharded else state

    def state(self) -> dict[str, Any]:
        scaler, optimizer = self.accelerator.scaler, self.optimizer.state_dict()
        return {
            "model": self.weights(),
            "model_ema": self.weights(averaged=True) if self.ema is not None else None,
            "optimizer": sharding.gathered(optimizer) if self.is_sharded else optimizer,
            "scaler": scaler.state_dict() if scaler is not None else None,
        }

    def load(self, state: dict[str, Any]) -> None:
        sharding.load_model_state(self.model, state["model"])
        adopt_saved_groups(self.optimizer, state["optimizer"], self.model, self.config.optim)
        sharding.load_optimizer_state(self.optimizer, state["optimizer"])
        if self.ema is not None:
            self.ema.load(state["model_ema"])
        if self.accelerator.scaler is not None:
            self.accelerator.scaler.load_state_dict(state["scaler"])


def _with_synchronized_statistics(model: nn.Module, accelerator: Accelerator) -> Any:
    if accelerator.num_processes == 1 or not batch_norms(model):
        return model
    if accelerator.device.type != "cuda":
        raise UserError("BatchNorm can be synchronised on CUDA only; here each process would have its own statistics.")
    return convert_sync_batchnorm(model)
