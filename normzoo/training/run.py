"""A whole run: from a resolved config to a finished run folder."""

import dataclasses
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from ..config.schema import DataConfig
from ..data.dataset import Data, load_data
from ..errors import UserError
from ..models.base import ZooModel
from ..models.discovery import find_norms
from ..stability.outcome import ENDED, beats_prior, objective
from ..stability.postmortem import post_mortem_lines
from ..tasks.sampling import import_diffusers
from ..terminal import duration, say
from . import hardware
from .checkpoints import read_checkpoint, read_newest_checkpoint
from .loop import Loop
from .model import create_trainable_model, export_model
from .resolve import Plan
from .run_folder import FORMAT_VERSION, RunFolder, fresh_folder
from .tracking import Tracker


def train(
    plan: Plan,
    name: str,
    resume: bool = False,
    replay: Path | None = None,
    load: Callable[[DataConfig], Data] = load_data,
) -> dict[str, Any]:
    """Returns the summary. `name` goes into the folder's name when the config has no `out`.

    `replay` is another run's checkpoint to start from.
    """
    config = plan.config
    if resume and config.out is None:
        raise UserError("--resume needs out, the folder of the run to continue: add --out=runs/my-run.")
    if config.out is not None:
        RunFolder(Path(config.out)).check_available(resume)
    if config.diffusion is not None and config.diffusion.grid_per_class:
        import_diffusers()  # now, not at the first validation

    accelerator = hardware.create_accelerator(config.train)
    with accelerator.local_main_process_first():
        data = load(config.data)
        if config.diffusion is None and len(data.classes) < 2:
            raise UserError(f"A classifier needs two classes or more, but the data has only {data.classes[0]!r}.")
        plan = plan.for_data(len(data.train))
        model = create_trainable_model(config, plan.source, plan.inputs, data.classes)
    if replay is not None:
        RunFolder(replay.parent.parent).check_same(plan.config, data.record())
    out = config.out or (str(fresh_folder(name)) if accelerator.is_main_process else "")
    folder = RunFolder(Path(broadcast_object_list([out])[0]))
    loop = Loop(plan, data, model, accelerator, folder)
    if accelerator.is_main_process:
        folder.claim(resume)
    try:
        return _train_in_folder(loop, plan, data, accelerator, replay)
    finally:
        folder.release()
        accelerator.end_training()


def _train_in_folder(
    loop: Loop, plan: Plan, data: Data, accelerator: Accelerator, replay: Path | None
) -> dict[str, Any]:
    folder, is_main = loop.folder, accelerator.is_main_process
    if is_main:
        folder.begin(plan.config, data.record())
    accelerator.wait_for_everyone()
    earlier = folder.read_json(folder.summary) if folder.summary.exists() else {}
    if earlier.get("status") in ENDED:
        say(f"The run in {folder.path} has already ended: {earlier['status']} at step {earlier['step']}.")
        return earlier
    checkpoint, metrics_source = read_newest_checkpoint(folder.checkpoints), folder
    if checkpoint is None and replay is not None:
        checkpoint, metrics_source = read_checkpoint(replay) | {"last_good_step": None}, RunFolder(replay.parent.parent)
    if checkpoint is not None:
        loop.restore(checkpoint)
    del checkpoint
    accelerator.wait_for_everyone()
    _announce(loop, plan, data)

    tracker = None
    if is_main:
        folder.summary.unlink(missing_ok=True)
        folder.write_metrics(line for line in metrics_source.read_metrics() if line["step"] <= loop.step)
        tracker = Tracker(plan.config.log, plan.config.flat(), folder.path)
    started, status, failure = time.monotonic(), "crashed", {}
    try:
        outcome = loop.run(tracker)
        if outcome in ("completed", "collapsed") and is_main:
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
    _tell_outcome(summary, folder)
    if is_main and plan.config.log.report and status != "interrupted":
        _write_report(folder)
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
    if train.accumulation > 1 and any(norm.kind in ("batchnorm", "actnorm") for norm in find_norms(loop.plain_model)):
        say(f"Note: with train.accumulation={train.accumulation}, batch statistics come from a part of each batch.")
    say(f"Run folder: {loop.folder.path}" + (f", resumed after step {loop.step}" if loop.step else ""))


def _summary(loop: Loop, status: str, seconds: float) -> dict[str, Any]:
    scores = dict.fromkeys(["val/loss_init", *(f"val/{name}" for name in loop.task.score_names)])
    model, prior = loop.plain_model, loop.watch.prior
    summary = {
        "format_version": FORMAT_VERSION,
        "status": status,
        "step": loop.step,
        **(scores | loop.results),
        "steps": loop.schedule.steps,
        "warmup_steps": loop.schedule.warmup_steps,
        f"val/{prior.score}_prior": prior.val_loss,
        "beats_prior": status == "completed" and beats_prior(loop.watch.history, prior, loop.results),
        "post_mortem": loop.post_mortem,
        "blocks": loop.watch.monitor.block_names,
        "parameters": _count_parameters(loop),
        "seconds": round(seconds, 1),
        "images_per_second": loop.progress.images_per_second,
        "design": dataclasses.asdict(model.design) if isinstance(model, ZooModel) else None,
        **hardware.environment(loop.accelerator),
    }
    return summary | {"objective": objective(summary)}


def _tell_outcome(summary: dict[str, Any], folder: RunFolder) -> None:
    if summary["status"] == "completed":
        top1 = summary.get("val/top1")
        result = f"loss {summary['val/loss']:.4f}" + ("" if top1 is None else f", accuracy {top1:.2%}")
        say(f"Completed in {duration(summary['seconds'])}. Validation {result}. The model is in {folder.model}")
        if not summary["beats_prior"]:
            say("It is no better yet than a model that has learned nothing, but ended too early to call it collapsed.")
    elif summary["status"] == "interrupted":
        say(f"Interrupted at step {summary['step']}. To continue, add: --resume --out={shlex.quote(str(folder.path))}")
    else:
        say("\n  ".join(post_mortem_lines(summary["status"], summary["post_mortem"])))
        replay = ["normzoo", "train", "--config", str(folder.config), "--monitor.every=1"]
        if checkpoint := summary["post_mortem"]["last_good_checkpoint"]:
            replay += ["--replay", str(folder.path / checkpoint)]
        say(f"  To replay the failure with every step probed: {shlex.join(replay)}")


def _write_report(folder: RunFolder) -> None:
    from ..reports.page import write_report  # matplotlib is slow to import

    try:
        write_report([folder], folder.report)
        say(f"Report: {folder.report}")
    except Exception as error:  # the run's results are already safe
        say(f"Could not write {folder.report}: {type(error).__name__}: {error}")
