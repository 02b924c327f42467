"""A whole run: from a resolved config to a finished run folder."""

import dataclasses
import time
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from ..data.dataset import Data, load_data
from ..errors import UserError
from ..models.base import ZooModel
from ..tasks.sampling import import_diffusers
from ..terminal import duration, say
from . import hardware
from .checkpoints import read_newest_checkpoint
from .loop import Loop
from .model import create_trainable_model, export_model
from .resolve import Plan
from .run_folder import FORMAT_VERSION, RunFolder, fresh_folder
from .tracking import Tracker


def train(plan: Plan, name: str, resume: bool = False) -> dict[str, Any]:
    """Returns the summary. `name` goes into the folder's name when the config has no `out`."""
    config = plan.config
    if resume and config.out is None:
        raise UserError("--resume needs out, the folder of the run to continue: add --out=runs/my-run.")
    if config.out is not None:
        RunFolder(Path(config.out)).check_available(resume)
    if config.diffusion is not None and config.diffusion.grid_per_class:
        import_diffusers()  # now, not at the first validation

    accelerator = hardware.create_accelerator(config.train)
    with accelerator.local_main_process_first():
        data = load_data(config.data)
        plan = plan.for_data(len(data.train))
        model = create_trainable_model(config, plan.source, plan.inputs, data.classes)
    out = config.out or (str(fresh_folder(name)) if accelerator.is_main_process else "")
    folder = RunFolder(Path(broadcast_object_list([out])[0]))
    loop = Loop(plan, data, model, accelerator, folder)
    if accelerator.is_main_process:
        folder.claim(resume)
    try:
        return _train_in_folder(loop, plan, data, accelerator)
    finally:
        folder.release()
        accelerator.end_training()


def _train_in_folder(loop: Loop, plan: Plan, data: Data, accelerator: Accelerator) -> dict[str, Any]:
    folder, is_main = loop.folder, accelerator.is_main_process
    if is_main:
        folder.begin(plan.config, data.record())
    accelerator.wait_for_everyone()
    earlier = folder.read_json(folder.summary) if folder.summary.exists() else {}
    if earlier.get("status") in ("completed", "diverged"):
        say(f"The run in {folder.path} has already ended: {earlier['status']} at step {earlier['step']}.")
        return earlier
    if (checkpoint := read_newest_checkpoint(folder.checkpoints)) is not None:
        loop.restore(checkpoint)
    del checkpoint
    accelerator.wait_for_everyone()
    _announce(loop, plan, data)

    tracker = None
    if is_main:
        folder.summary.unlink(missing_ok=True)
        folder.rewind_metrics(loop.step)
        tracker = Tracker(plan.config, folder.path)
    started, status, failure = time.monotonic(), "crashed", {}
    try:
        outcome = loop.run(tracker)
        if outcome == "completed" and is_main:
            export_model(loop.final_model(), plan.inputs, data.classes, folder.model)
        status = outcome
    except KeyboardInterrupt:
        status = "interrupted"
    except Exception as error:
        failure = {"error": f"{type(error).__name__}: {error}"}
        raise
    finally:
        summary = _summary(loop, status, time.monotonic() - started) | failure
        if tracker is not None:
            try:
                folder.write_json(folder.summary, summary)
            finally:
                tracker.finish(summary)
    _report(summary, folder)
    return summary


def _count_parameters(loop: Loop) -> int:
    return sum(parameter.numel() for parameter in loop.plain_model.parameters())


def _announce(loop: Loop, plan: Plan, data: Data) -> None:
    config, train = plan.config, plan.config.train
    choices = [
        f"{key} {value}" for key, value in config.model.arguments.items() if key in ("norm", "placement", "gate")
    ]
    say(f"Model: {', '.join([plan.source.architecture, f'{_count_parameters(loop):,} parameters', *choices])}")
    say(
        f"Data: {config.data.name}, {len(data.classes)} classes, {len(data.train):,} training and "
        f"{len(data.val):,} validation images ({data.val_name}) at {plan.inputs.size} px"
    )
    say(
        f"Training: {loop.schedule.steps:,} steps of {train.batch_size} images, {loop.schedule.warmup_steps:,} of them "
        f"warmup, on {loop.accelerator.num_processes} × {loop.accelerator.device.type} with {train.threads} threads, "
        f"{train.precision}{', compiled' if train.compile else ''}"
    )
    say(f"Run folder: {loop.folder.path}" + (f", resumed after step {loop.step}" if loop.step else ""))


def _summary(loop: Loop, status: str, seconds: float) -> dict[str, Any]:
    scores = dict.fromkeys(["val/loss_init", *(f"val/{name}" for name in loop.task.score_names)])
    model = loop.plain_model
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "step": loop.step,
        **(scores | loop.results),
        "parameters": _count_parameters(loop),
        "seconds": round(seconds, 1),
        "images_per_second": loop.progress.images_per_second,
        "design": dataclasses.asdict(model.design) if isinstance(model, ZooModel) else None,
        **hardware.environment(loop.accelerator),
    }


def _report(summary: dict[str, Any], folder: RunFolder) -> None:
    if summary["status"] == "completed":
        top1 = summary.get("val/top1")
        result = f"loss {summary['val/loss']:.4f}" + ("" if top1 is None else f", accuracy {top1:.2%}")
        say(f"Completed in {duration(summary['seconds'])}. Validation {result}. The model is in {folder.model}")
    elif summary["status"] == "diverged":
        say(f"Diverged at step {summary['step']}: the loss or its gradient is not finite. See {folder.summary}")
    else:
        say(f"Interrupted at step {summary['step']}. To continue, add: --resume --out={folder.path}")
