"""Batches. The global training batch, with all its augmentation, is a pure function of seed and step."""

import atexit
import signal
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..config.schema import AugmentConfig
from ..errors import UserError
from ..internals import loader_shutdown
from . import augment, geometry
from .draws import Draws, generator
from .images import Split

_PIXELS_AT_ONCE, _MAX_STEPS_AT_ONCE = 2**21, 16


@dataclass(frozen=True)
class InputFormat:
    """What the model takes."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float

    @property
    def channels(self) -> int:
        return len(self.mean)

    def normalize(self, images: Tensor) -> Tensor:
        mean, std = (torch.tensor(values, device=images.device).view(-1, 1, 1) for values in (self.mean, self.std))
        return (images / 255 - mean) / std


class Batch(NamedTuple):
    images: Tensor  # uint8, (B, C, S, S)
    labels: Tensor
    partner_labels: Tensor  # of the image that each was mixed with
    lam: Tensor

    @classmethod
    def unmixed(cls, images: Tensor, labels: Tensor) -> "Batch":
        return cls(images, labels, labels, torch.ones(len(labels)))


class Batches(Dataset[Any]):
    def build(self, index: int) -> Batch:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Batch | UserError:
        try:
            return self.build(index)
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback

    def load(self, indices: Sequence[int], workers: int, device: torch.device) -> Generator[Batch, None, None]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=indices,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=_leave_interrupts_to_the_trainer,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        batches = iter(loader)
        stop_workers = loader_shutdown(batches)
        atexit.register(stop_workers)  # or Python would send them SIGTERM, and wait for ever
        try:
            for batch in batches:
                if isinstance(batch, UserError):
                    raise batch
                yield Batch(*(tensor.to(device, non_blocking=True) for tensor in batch))
        finally:
            atexit.unregister(stop_workers)
            stop_workers()


def _leave_interrupts_to_the_trainer(worker: int) -> None:
    """Ignores signals. The launcher signals every process, and a worker's death would end the run before it saves."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


class TrainBatches(Batches):
    """Indexed by step, from 1. Gives one process's rows of the global batch."""

    def __init__(
        self,
        split: Split,
        inputs: InputFormat,
        config: AugmentConfig,
        seed: int,
        batch_size: int,
        rows: slice,
    ) -> None:
        self.split = split
        self.inputs = inputs
        self.config = config
        self.seed = seed
        self.batch_size = batch_size
        self.rows = rows
        self._epoch, self._order = -1, np.empty(0, dtype=np.int64)
        self._prepared: dict[int, tuple[Tensor, Tensor]] = {}

    def draws(self, step: int) -> Draws:
        return Draws(self.seed, step, self.batch_size, self.rows)

    def _positions(self, step: int) -> np.ndarray:
        epoch, index = divmod(step - 1, len(self.split) // self.batch_size)
        if epoch != self._epoch:
            self._epoch, self._order = (
                epoch,
                generator(self.seed, epoch, "order").permutation(len(self.split)),
            )
        return self._order[index * self.batch_size : (index + 1) * self.batch_size]

    def _paired_draws(self, step: int) -> Draws:
        """Returns the draws of whole pairs, so that every image's mixing partner is at hand."""
        paired = slice(self.rows.start // 2 * 2, min(self.batch_size, (self.rows.stop + 1) // 2 * 2))
        return Draws(self.seed, step, self.batch_size, paired)

    def _prepare(self, first: int) -> None:
        """Takes this step, and with small images the next few, as far as RandAugment."""
        count, pixels = 1, (self.rows.stop - self.rows.start) * self.inputs.size**2
        if self.config.randaugment and get_worker_info() is None:  # a worker gets every nth step only
            count = max(1, min(_MAX_STEPS_AT_ONCE, _PIXELS_AT_ONCE // pixels))
        all_draws = [self._paired_draws(step) for step in range(first, first + count)]
        parts = [self.split.take(self._positions(draws.step)[draws.rows]) for draws in all_draws]
        images: Sequence[Tensor] = [self._cropped(*pair) for pair in zip(parts, all_draws, strict=True)]
        if self.config.randaugment:
            images = augment.randaugment(images, self.config.randaugment, all_draws)
        self._prepared = {first + i: (images[i], torch.from_numpy(part.labels)) for i, part in enumerate(parts)}

    def build(self, index: int) -> Batch:
        if index not in self._prepared:
            self._prepare(index)
        (images, labels), draws = self._prepared.pop(index), self._paired_draws(index)
        if self.config.erasing:
            images = augment.erase(images, self.config.erasing, draws)
        batch = Batch.unmixed(images, labels)
        if self.config.mixup or self.config.cutmix:
            mixed, lam = augment.mix(images, self.config.mixup, self.config.cutmix, draws)
            batch = Batch(mixed, labels, labels[augment.partners(len(labels))], lam)
        own = slice(self.rows.start - draws.rows.start, self.rows.stop - draws.rows.start)
        return Batch(*(tensor[own].contiguous() for tensor in batch))

    def _cropped(self, part: Split, draws: Draws) -> Tensor:
        config, size = self.config, self.inputs.size
        if config.crop == "resized":
            boxes = draws.uniform("crop", geometry.CROP_DRAWS)
            images = geometry.random_resized_crops(part.images, part.rows, size, config.min_scale, boxes)
        else:
            images = geometry.center_crops(part.images, part.rows, size, crop_pct=1.0)
        images = geometry.with_channels(images, self.inputs.channels)
        if config.crop == "pad":
            images = augment.shift(images, config.padding, draws)
        if config.flip:
            images = augment.flip(images, draws)
        return images


class EvalBatches(Batches):
    """The split in order, each image once, so the last batch may be short."""

    def __init__(self, split: Split, inputs: InputFormat, batch_size: int) -> None:
        self.split = split
        self.inputs = inputs
        self.batch_size = batch_size

    def __len__(self) -> int:
        return -(-len(self.split) // self.batch_size)

    def positions(self, index: int) -> np.ndarray:
        return np.arange(index * self.batch_size, min(len(self.split), (index + 1) * self.batch_size))

    def build(self, index: int) -> Batch:
        part = self.split.take(self.positions(index))
        images = geometry.center_crops(part.images, part.rows, self.inputs.size, self.inputs.crop_pct)
        images = geometry.with_channels(images, self.inputs.channels).contiguous()
        return Batch.unmixed(images, torch.from_numpy(part.labels))
