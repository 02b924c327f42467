"""What a run says when it starts and when it ends."""

import shlex
from pathlib import Path

from ..config.user_code import read_copy
from ..data.dataset import Data
from ..models.discovery import find_norms
from ..runs.folder import RunFolder
from ..runs.records import Summary
from ..terminal import duration, say
from .recorder import RunRecorder
from .resolve import Plan


def announce(recorder: RunRecorder, plan: Plan, data: Data) -> None:
    config, train, schedule, state = plan.config, plan.config.train, recorder.schedule, recorder.state
    choices = [
        f"{key} {value}" for key, value in config.model.arguments.items() if key in ("norm", "placement", "gate")
    ]
    size = f"{recorder.validator.count_parameters():,} parameters"
    say(f"Model: {', '.join([plan.source.architecture, size, *choices])}")
    if plan.proxy:
        say(f"It is {plan.proxy}.")
    elif (design := plan.built.design) and design.ratios.width != 1:
        say(f"It is scaled to train like a model of {1 / design.ratios.width:.3g} times its width (base_width).")
    say(
        f"Data: {config.data.name}, {len(data.classes)} classes, {len(data.train):,} training and "
        f"{len(data.val):,} validation images ({data.val_name}) at {plan.inputs.size} px"
    )
    say(
        f"Training: {schedule.steps:,} steps of {train.batch_size} images, {schedule.warmup_steps:,} of them "
        f"warmup, on {state.ranks.count} × {state.accelerator.device.type} with {train.threads} threads, "
        f"{train.precision}{', compiled' * bool(train.compile)}"
        f"{', in a CUDA graph' * plan.uses_graph}{', FSDP2' * state.is_sharded}"
    )
    if train.accumulation > 1 and any(norm.kind == "batchnorm" for norm in find_norms(recorder.validator.model)):
        say(f"Note: with train.accumulation={train.accumulation}, batch statistics come from a part of each batch.")
    if plan.code.files:
        say(f"Imported code: {', '.join(str(file.path) for file in plan.code.files.values())}")
    for what in _changed_since_pretraining(plan):
        say(f"Warning: {what} has changed since the pretrained run, so its weights may compute another function.")
    say(f"Run folder: {recorder.folder.path}" + (f", resumed after step {state.step}" if state.step else ""))


def _changed_since_pretraining(plan: Plan) -> list[str]:
    """Returns the imported files and the plug-ins that differ from the pretrained run's."""
    source = RunFolder(Path(plan.source.name.removeprefix("local-dir:")).parent)
    if not (plan.config.model.pretrained and plan.source.name.startswith("local-dir:") and source.data.is_file()):
        return []
    then, now = source.read_json(source.data).get("plugins", {}), plan.code.hashes
    if source.code.is_dir():
        then |= read_copy(source.stored_config().imports, source.code).hashes
    changed = [name for name in now if then.get(name, now[name]) != now[name]]
    return [str(plan.code.files[name].path) if name in plan.code.files else name for name in changed]


def tell_outcome(summary: Summary, folder: RunFolder) -> None:
    if summary.post_mortem is not None:
        say("\n  ".join(summary.post_mortem.lines(summary.status)))
        replay = ["normzoo", "train", "--config", str(folder.config), "--monitor.every=1"]
        if checkpoint := summary.post_mortem.last_good_checkpoint:
            replay += ["--replay", str(folder.path / checkpoint)]
        say(f"  To find what mends it, by trying: {shlex.join(['normzoo', 'diagnose', str(folder.path)])}")
        say(f"  To replay the failure with every step probed: {shlex.join(replay)}")
    elif summary.status == "interrupted":
        say(f"Interrupted at step {summary.step}. To continue, add: --resume --out={shlex.quote(str(folder.path))}")
    else:
        top1 = summary.metrics.get("val/top1")
        result = f"loss {summary.metrics['val/loss']:.4f}" + ("" if top1 is None else f", accuracy {top1:.2%}")
        say(f"Completed in {duration(summary.seconds or 0)}. Validation {result}. The model is in {folder.model}")
        if not summary.beats_prior:
            say("It is no better yet than a model that has learned nothing, but ended too early to call it collapsed.")
