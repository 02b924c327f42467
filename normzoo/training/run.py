"""A whole run: from a resolved config to a finished run folder."""

import contextlib
import dataclasses
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ..config.schema import DataConfig
from ..config.user_code import read_copy
from ..data.dataset import Data, load_data
from ..errors import UserError
from ..models.base import ZooModel
from ..models.discovery import find_norms
from ..stability.outcome import ENDED, beats_prior, objective
from ..stability.postmortem import post_mortem_lines
from ..tasks.sampling import import_diffusers
from ..terminal import duration, say
from . import hardware
from .checkpoints import list_checkpoints, read_checkpoint, read_newest_checkpoint
from .export import export_model
from .fingerprints import fingerprints
from .launcher import create_accelerator
from .loop import Loop
from .model import create_trainable_model, explain_missing_model
from .ranks import Ranks
from .resolve import Plan
from .run_folder import FORMAT_VERSION, RunFolder, differences, fresh_folder, is_harmless
from .signals import stop_requests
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

    accelerator = create_accelerator(config.train)
    ranks = Ranks(accelerator)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(accelerator.end_training)
        data = _load_on_every_rank(config.data, load, accelerator)
        if config.diffusion is None and len(data.classes) < 2:
            raise UserError(f"A classifier needs two classes or more, but the data has only {data.classes[0]!r}.")
        plan = plan.for_data(len(data.train))
        record = plan.inputs_record(data.record())
        _check_ranks_agree(plan, record, ranks)
        model = create_trainable_model(config, plan.source, plan.inputs, data.classes, data)
        if replay is not None:
            RunFolder(replay.parent.parent).check_same(plan.config, record)
        folder = RunFolder(Path(ranks.first_does(lambda: config.out or str(fresh_folder(name)))))
        loop = Loop(plan, data, model, accelerator, folder)
        cleanup.callback(folder.release)
        ranks.first_does(lambda: folder.claim(resume))

        earlier = ranks.first_does(lambda: folder.begin(plan.config, record, plan.code))
        if earlier.get("status") in ENDED:
            say(f"The run in {folder.path} has already ended: {earlier['status']} at step {earlier['step']}.")
            summary = earlier
            if earlier["status"] != "diverged" and not ranks.first_does(lambda: folder.has_model):
                _export_again(loop, plan, data, earlier["step"])
        else:
            _restore(loop, replay)
            _announce(loop, plan, data)
            summary = _run_and_record(loop, plan, data)
            _tell_outcome(summary, folder)
        lacks_report = summary["status"] in ENDED and (summary is not earlier or not folder.report.exists())
        if ranks.is_first and config.log.report and lacks_report:
            _write_report(folder)
        return summary


def _load_on_every_rank(config: DataConfig, load: Callable[[DataConfig], Data], accelerator: Accelerator) -> Data:
    """Each machine's first process goes first, so that it alone downloads or decodes."""
    ranks = Ranks(accelerator)
    data = ranks.all_do(lambda: load(config) if accelerator.is_local_main_process else None)
    return ranks.all_do(lambda: data or load(config))


def _check_ranks_agree(plan: Plan, record: dict[str, Any], ranks: Ranks) -> None:
    if not ranks.agree({key: value for key, value in plan.config.flat().items() if not is_harmless(key)}):
        raise UserError("The processes have different configs. If their hardware differs, set train.precision.")
    if not ranks.agree(fingerprints(record)):
        raise UserError(f"The machines have different code, weights, or images under {plan.config.data.root}.")


def _restore(loop: Loop, replay: Path | None) -> None:
    """Takes the loop, and the folder's metrics, back to the newest checkpoint."""
    folder = source = loop.folder
    checkpoint = loop.ranks.all_do(lambda: read_newest_checkpoint(folder.checkpoints))
    if checkpoint is None and replay is not None:
        checkpoint, source = read_checkpoint(replay) | {"last_good_step": None}, RunFolder(replay.parent.parent)
    if not loop.ranks.agree(checkpoint and checkpoint["step"]):
        raise UserError(f"The processes see different checkpoints in {folder.path}. It must be on a shared disk.")
    if checkpoint is not None:
        saved = checkpoint["config"]
        if changes := differences(saved, loop.config.flat(), lambda key: key in saved and not is_harmless(key)):
            raise UserError("\n".join([f"The newest checkpoint in {source.checkpoints} is another run's:", *changes]))
        loop.restore(checkpoint)
    count = checkpoint["metric_lines"] if checkpoint else 0

    def rewind() -> None:
        lines = source.read_metrics(count)
        if len(lines) < count:
            say(f"Warning: {source.metrics} has lost {count - len(lines)} of its {count} lines up to step {loop.step}.")
        folder.summary.unlink(missing_ok=True)
        loop.start_metrics(lines)

    loop.ranks.first_does(rewind)


def _export_again(loop: Loop, plan: Plan, data: Data, step: int) -> None:
    folder = loop.folder
    path = loop.ranks.first_does(lambda: list_checkpoints(folder.checkpoints).get(step))
    if path is None:
        say(explain_missing_model(folder))
        return
    loop.restore(loop.ranks.all_do(lambda: read_checkpoint(path)))
    model = loop.final_model()
    loop.ranks.first_does(lambda: export_model(model, plan.inputs, data.classes, folder.model))
    say(f"It had lost its model, which is now exported again from {path.name}.")


def _run_and_record(loop: Loop, plan: Plan, data: Data) -> dict[str, Any]:
    folder, status, failure = loop.folder, "crashed", {}
    # Until the summary is written: one Ctrl-C arrives twice under the launcher.
    with stop_requests() as stop:
        tracker = Tracker(plan.config.log, plan.config.flat(), folder.path) if loop.ranks.is_first else None
        try:
            if tracker is not None:
                tracker.catch_up(folder.read_metrics())
            outcome = loop.run(tracker, stop)
            if outcome in ("completed", "collapsed"):
                model = loop.final_model()
                loop.ranks.first_does(lambda: export_model(model, plan.inputs, data.classes, folder.model))
            status = outcome
        except KeyboardInterrupt:
            status = "interrupted"
        except Exception as error:
            failure = {"error": f"{type(error).__name__}: {error}"}
            raise
        finally:
            summary = _summary(loop, status) | failure
            if tracker is not None:
                try:
                    with contextlib.suppress(OSError) if failure else contextlib.nullcontext():  # the first error tells
                        folder.write_json(folder.summary, summary)
                finally:
                    tracker.finish(summary)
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
        f"{train.precision}{', compiled' * bool(train.compile)}{', FSDP2' * loop.learner.is_sharded}"
    )
    if train.accumulation > 1 and any(norm.kind == "batchnorm" for norm in find_norms(loop.plain_model)):
        say(f"Note: with train.accumulation={train.accumulation}, batch statistics come from a part of each batch.")
    if plan.code.files:
        say(f"Imported code: {', '.join(str(file.path) for file in plan.code.files.values())}")
    for path in _changed_since_pretraining(plan):
        say(f"Warning: {path} has changed since the pretrained run, so its weights may compute another function.")
    say(f"Run folder: {loop.folder.path}" + (f", resumed after step {loop.step}" if loop.step else ""))


def _changed_since_pretraining(plan: Plan) -> list[str]:
    """Returns the imported files that differ from the pretrained run's copies."""
    if not plan.source.name.startswith("local-dir:"):
        return []
    source = RunFolder(Path(plan.source.name.removeprefix("local-dir:")).parent)
    if not (source.code.is_dir() and source.config.is_file() and plan.config.model.pretrained):
        return []
    then, now = read_copy(source.stored_config().imports, source.code).hashes, plan.code.hashes
    return [str(file.path) for name, file in plan.code.files.items() if then.get(name, now[name]) != now[name]]


def _summary(loop: Loop, status: str) -> dict[str, Any]:
    scores = dict.fromkeys(["val/loss_init", *(f"val/{name}" for name in loop.task.score_names)])
    model, prior = loop.plain_model, loop.prior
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
        "seconds": round(loop.seconds, 1),
        "images_per_second": loop.progress.images_per_second,
        "design": dataclasses.asdict(model.design) if isinstance(model, ZooModel) else None,
        **hardware.environment(loop.accelerator),
    }
    if status in ENDED and loop.ranks.is_first:
        probes = loop.folder.last_probes()
        summary |= {key: probes[key] for key in ("monitor/update_ratio", "update_ratio_step") if key in probes}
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
