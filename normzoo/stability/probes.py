"""What flows through each block, read in a separate pass that leaves the model as it was."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import vision_transformer
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.overrides import TorchFunctionMode

from ..models.layers.norms import DynamicTanh, widen
from ..models.layers.residual import Block, Residual

Readings = dict[str, dict[str, float]]  # probe -> block label -> value

INPUT, OTHER = "input", "other"  # labels for the stream before the first block, and for what is in no block
SATURATED = 0.99
_BLOCK_NAMES = re.compile(r"Block|Bottleneck|Residual|DepthwiseSeparable|EncoderLayer")
_SOFTMAXES = (torch.softmax, Tensor.softmax, F.softmax)


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The innermost modules that stand in a list and are named like a block."""
    found = {
        f"{prefix}.{name}".lstrip("."): child
        for prefix, parent in model.named_modules()
        if isinstance(parent, nn.Sequential | nn.ModuleList)
        for name, child in parent.named_children()
        if _BLOCK_NAMES.search(type(child).__name__)
    }
    return {name: block for name, block in found.items() if not any(other.startswith(f"{name}.") for other in found)}


def whole(tensor: Any) -> Tensor:
    """Under FSDP2, gathered from every rank."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def magnitude(tensor: Tensor) -> float:
    """The Euclidean norm, in float64 where the device has it: an exploding stream's squares overflow fp32."""
    dtype = torch.float32 if tensor.device.type == "mps" else torch.float64
    return torch.linalg.vector_norm(whole(tensor.detach()), dtype=dtype).item()


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.inf if numerator else 0.0


@contextlib.contextmanager
def scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Within it the model works on copies of its buffers."""
    saved = [(module, dict(module._buffers)) for module in model.modules() if module._buffers]
    for module, buffers in saved:
        module._buffers.update({name: buffer.clone() for name, buffer in buffers.items() if buffer is not None})
    try:
        yield
    finally:
        for module, buffers in saved:
            module._buffers.update(buffers)


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Runs the model eagerly and without dropout, then restores its mode, its buffers and the random state.

    BatchNorm keeps its mode, so that it normalises as it does in training.
    """
    modes = {module: module.training for module in model.modules()}
    devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    model.eval()
    for module, is_training in modes.items():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.training = is_training
    try:
        with scratch_buffers(model), torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        model.train(modes[model])  # some timm models clear their caches here
        for module, is_training in modes.items():
            module.training = is_training
            if isinstance(module, FSDPModule):  # it would keep its whole weights for a backward pass
                module.reshard()


def token_similarity(tokens: Tensor) -> float:
    """The mean cosine between two different tokens of an image, for (B, N, C). It is 1 at rank collapse."""
    directions = F.normalize(widen(tokens), dim=-1)
    pairs = directions.sum(dim=1).square().sum(dim=-1) - directions.square().sum(dim=(1, 2))
    return pairs.mean().item() / (tokens.shape[1] * (tokens.shape[1] - 1))


class _Recorder(TorchFunctionMode):
    """Hooks for one pass. As a function mode it also sees the attention of any model, fused or not."""

    def __init__(self, channels_last: bool) -> None:
        super().__init__()
        self.channels_last = channels_last
        self.readings: Readings = defaultdict(dict)
        self.label: str | None = None  # of the block that is running
        self.block_input: Tensor | None = None
        self.stream: Tensor | None = None  # what the running branch will be added to
        self.saturations: list[float] = []

    def attach(self, label: str, block: nn.Module, hooks: contextlib.ExitStack) -> None:
        def after(module: nn.Module, record: Callable[[Any, Any], None]) -> None:
            hooks.enter_context(module.register_forward_hook(lambda _, inputs, output: record(inputs, output)))

        hooks.enter_context(block.register_forward_pre_hook(lambda _, inputs: self.enter(label, inputs)))
        after(block, lambda inputs, output: self.leave(label, output))
        for name, (module, extends_stream) in _branch_ends(block).items():
            after(module, lambda _, update, n=name, e=extends_stream: self.branch(n, update, e))  # type: ignore[misc]
        for module in block.modules():
            if isinstance(module, Residual):
                hooks.enter_context(module.register_forward_pre_hook(self.set_stream))
            elif isinstance(module, DynamicTanh):
                after(module, lambda inputs, _, norm=module: self.saturation(norm, inputs[0]))  # type: ignore[misc]
        if isinstance(block, Block) and block.modulation is not None and block.adaln_gate_positions():
            after(block.modulation, lambda _, vectors: self.adaln_gates(block.adaln_gate_positions(), vectors))

    def record(self, probe: str, value: float) -> None:
        if self.label is not None:
            self.readings[probe][self.label] = value

    def set_stream(self, residual: Residual, inputs: Sequence[Any]) -> None:
        self.stream = widen(inputs[0]) * residual.skip

    def record_stream(self, stream: Tensor) -> None:
        self.record("stream_rms", magnitude(stream) / stream.numel() ** 0.5)
        self.record("stream_max", stream.abs().max().item())
        if stream.ndim == 4:
            stream = (stream if self.channels_last else stream.movedim(1, -1)).flatten(1, 2)
        if stream.ndim == 3 and stream.shape[1] > 1:
            self.record("token_similarity", token_similarity(stream))

    def enter(self, label: str, inputs: Sequence[Any]) -> None:
        # A copy, because some blocks work in place.
        self.stream = self.block_input = widen(inputs[0]).clone() if inputs and isinstance(inputs[0], Tensor) else None
        if not self.readings and self.stream is not None:
            self.label = INPUT
            self.record_stream(self.stream)
        self.label, self.saturations = label, []

    def leave(self, label: str, output: Any) -> None:
        stream = output[0] if isinstance(output, tuple | list) else output
        self.record_stream(stream)
        if self.block_input is not None and self.block_input.shape == stream.shape:
            self.record("block_change", ratio(magnitude(stream - self.block_input), magnitude(self.block_input)))
        if self.saturations:
            self.record("dyt_saturation", sum(self.saturations) / len(self.saturations))
        self.label = None

    def branch(self, name: str, update: Tensor, extends_stream: bool) -> None:
        if self.stream is not None:
            self.record(f"branch_ratio_{name}", ratio(magnitude(update), magnitude(self.stream)))
            self.stream = self.stream + update if extends_stream else self.stream

    def saturation(self, norm: DynamicTanh, x: Tensor) -> None:
        self.saturations.append((norm.normalize(widen(x)).abs() > SATURATED).float().mean().item())

    def adaln_gates(self, positions: list[int], vectors: list[Tensor]) -> None:
        self.record("adaln_gate", widen(torch.cat([vectors[position] for position in positions])).abs().mean().item())

    def attention(self, logits: Tensor) -> None:
        largest = logits.max().item()
        if self.label in self.readings["attn_max_logit"]:  # a second attention in this block
            earlier = self.readings["attn_max_logit"][self.label]
            self.record("attn_max_logit", earlier if math.isnan(earlier) or earlier >= largest else largest)
        else:
            self.record("attn_max_logit", largest)
            entropies = torch.special.entr(widen(logits).softmax(dim=-1)).sum(dim=-1)
            self.record("attn_entropy", entropies[~logits.isneginf().all(dim=-1)].mean().item())  # a row may be masked

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.label is not None and func is F.scaled_dot_product_attention:
            self.attention(_fused_logits(*args, **kwargs))
        elif self.label is not None and func in _SOFTMAXES:
            given = dict(zip(("input", "dim"), args, strict=False)) | kwargs
            if given["input"].ndim == 4 and given.get("dim") in (-1, 3):
                self.attention(given["input"])
        return func(*args, **kwargs)


def _fused_logits(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Returns what `scaled_dot_product_attention` hands its softmax, in fp32 or wider as the kernel has it."""
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    with torch.autocast(query.device.type, enabled=False):
        logits = widen(query) @ widen(key).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        logits = logits.masked_fill(logits.new_ones(logits.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if attn_mask is None:
        return logits
    return logits.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else logits + attn_mask


def _branch_ends(block: Any) -> dict[str, tuple[nn.Module, bool]]:
    """The module whose output a branch adds, and whether the recorder must keep track of that sum itself."""
    if isinstance(block, Block):
        return {name: (getattr(block, name).drop_path, False) for names in block.sublayers for name in names}
    if type(block) in (vision_transformer.Block, vision_transformer.ResPostBlock):
        return {"attn": (block.drop_path1, True), "mlp": (block.drop_path2, True)}
    return {}


@torch.no_grad()
def read_activations(model: nn.Module, blocks: Mapping[str, nn.Module], inputs: Sequence[Any]) -> Readings:
    """`blocks` are by label."""
    is_zoo = any(isinstance(block, Block) for block in blocks.values())
    recorder = _Recorder(channels_last=is_zoo or getattr(model, "output_fmt", None) == "NHWC")
    with undisturbed(model), contextlib.ExitStack() as hooks:
        for label, block in blocks.items():
            recorder.attach(label, block, hooks)
        with recorder:
            model(*inputs)
    return {probe: values for probe, values in recorder.readings.items() if values}
