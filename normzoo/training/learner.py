"""The model, optimiser and moving average, and one update of them."""

import contextlib
import math
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from ..config.schema import Config
from ..data.draws import generator
from ..errors import UserError
from ..models.layers.residual import Block
from ..stability.probes import scratch_buffers
from ..tasks.base import Examples, Task
from .ema import Ema
from .optimizer import create_optimizer, set_learning_rate

# A run shows its speed before it pauses to compile. Fixed by step, so that a resumed run does the same.
EAGER_STEPS = 3


class Update(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    is_finite: bool  # if not, the weights were left as they were
    was_clipped: bool


class Learner:
    def __init__(self, model: Any, task: Task, config: Config, accelerator: Accelerator) -> None:
        self.task = task
        self.config = config
        self.accelerator = accelerator
        self.model = _with_synchronized_statistics(model, accelerator).to(accelerator.device).train()
        if config.train.grad_checkpointing:
            model.set_grad_checkpointing()
        self._awaits_compilation = bool(config.train.compile)
        self.wrapped, self.optimizer = accelerator.prepare(self.model, create_optimizer(self.model, config.optim))
        # Autocast is applied in `_forward`, so that the model itself still runs in fp32 for the sharpness.
        accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        self.last_inputs: list[tuple[Tensor, ...]] = []  # the model's arguments in each pass of the last update
        self.ema = Ema(self.model, config.train.ema) if config.train.ema else None

    def compiles_at(self, step: int) -> bool:
        return self._awaits_compilation and step > EAGER_STEPS

    def _forward(self, *inputs: Tensor) -> Tensor:
        self.last_inputs.append(inputs)
        with self.accelerator.autocast():
            return self.wrapped(*inputs)

    def _counting_batches_once(self) -> contextlib.AbstractContextManager[None]:
        """Gradient checkpointing runs each block again, which would update BatchNorm's statistics twice."""
        return scratch_buffers(self.model) if self.config.train.grad_checkpointing else contextlib.nullcontext()

    def update(self, step: int, examples: Examples, lr: float) -> Update:
        accelerator, passes = self.accelerator, self.config.train.accumulation
        if self.compiles_at(step):
            _compile(self.model)
            self._awaits_compilation = False
        # Dropout and drop path draw from torch's generator, so a resumed run needs no saved random state.
        purpose = f"model {accelerator.process_index}"
        torch.manual_seed(int(generator(self.config.seed, step, purpose).integers(2**63)))
        self.optimizer.zero_grad()
        self.last_inputs = []
        loss = torch.zeros((), device=accelerator.device)
        for index in range(passes):
            part = {name: values.chunk(passes)[index] for name, values in examples.items()}
            with accelerator.no_sync(self.wrapped) if index < passes - 1 else contextlib.nullcontext():
                part_loss = self.task.loss(self._forward, part) / passes
                with self._counting_batches_once():
                    accelerator.backward(part_loss)
            loss += part_loss.detach()

        accelerator.unscale_gradients()
        parameters = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        mean_loss, grad_norm = torch.stack([accelerator.reduce(loss, "mean"), norm]).tolist()
        # fp16's loss scaler overflows on purpose now and then, and skips that step itself.
        is_finite = math.isfinite(mean_loss) and (math.isfinite(grad_norm) or accelerator.scaler is not None)
        limit = self.config.optim.clip_grad or math.inf
        is_clipped = is_finite and limit < grad_norm < math.inf
        if is_clipped:
            nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        if is_finite:
            set_learning_rate(self.optimizer, lr)
            self.optimizer.step()
            if self.ema is not None:
                self.ema.update(step)
        return Update(mean_loss, grad_norm, is_finite, is_clipped)

    def state(self) -> dict[str, Any]:
        scaler = self.accelerator.scaler
        return {
            "model": self.model.state_dict(),
            "model_ema": self.ema.state if self.ema is not None else None,
            "optimizer": self.optimizer.state_dict(),
            "scaler": scaler.state_dict() if scaler is not None else None,
        }

    def load(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.ema is not None:
            self.ema.load(state["model_ema"])
        if self.accelerator.scaler is not None:
            self.accelerator.scaler.load_state_dict(state["scaler"])


def _with_synchronized_statistics(model: nn.Module, accelerator: Accelerator) -> Any:
    has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
    if accelerator.num_processes == 1 or not has_batch_norm:
        return model
    if accelerator.device.type != "cuda":
        raise UserError("BatchNorm can be synchronised on CUDA only; here each process would have its own statistics.")
    return convert_sync_batchnorm(model)


def _compile(model: nn.Module) -> None:
    """Block by block: blocks of one shape share their compiled code."""
    torch.compiler.reset()
    parts: list[nn.Module] = [module for module in model.modules() if isinstance(module, Block)] or [model]
    # A block with its own drop-path rate or scale needs a graph of its own.
    torch._dynamo.config.recompile_limit = max(8, 2 * len(parts))
    torch._dynamo.config.suppress_errors = True  # a broken toolchain costs a warning and speed, not the run
    for part in parts:
        part.compile(dynamic=False)
