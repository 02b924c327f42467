"""A run folder, opened to evaluate or sample its model."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import timm
import torch

from ...config.layers import parse_overrides
from ...config.loading import Origins, import_user_code
from ...config.plugins import find_plugins, hash_plugins
from ...config.schema import Config
from ...config.user_code import registered
from ...data.batches import InputFormat
from ...errors import UserError
from ...files import user_path
from ...runs import migrations
from ...runs.checkpoints import list_checkpoints, read_checkpoint
from ...runs.folder import RunFolder
from ...tasks.sampling import check_guidance
from ...terminal import say
from ..setup import hardware
from ..setup.model import create_model, explain_missing_model, find_model, input_format, model_folder
from ..setup.resolve import Plan
from .outputs import check_outputs


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder
    config: Config
    inputs: InputFormat
    classes: list[str]
    model: Any  # in evaluation mode
    step: int
    threads: int | None  # if an override asks for a number

    def on_this_machine(self) -> "SavedRun":
        """Sets the threads, and moves the model from the CPU to the best device."""
        self.model.to(hardware.use_machine(self.threads or hardware.choose_threads()))
        return self.checked()

    def checked(self) -> "SavedRun":
        if self.step == self.folder.read_summary().step:
            check_outputs(self.model, self.folder)
        return self


def open_run(path: str, step: int | None, overrides: Sequence[str] = (), allowed: tuple[str, ...] = ()) -> SavedRun:
    """Opens it with its exported model, or its checkpoint at `step`. `allowed` are the prefixes of keys to override."""
    given = parse_overrides(overrides)
    if refused := [key for key in given if not key.startswith(allowed)]:
        raise UserError(f"{refused[0]} has no effect here. These can be overridden: {', '.join(allowed)}.")
    location = user_path(path)
    folder = RunFolder(
        location.parent if location.name == "model" and (location / "config.json").is_file() else location
    )
    config = folder.stored_config(overrides)
    recorded = folder.read_json(folder.data)
    _load_code(folder, config, recorded)
    check_guidance(config)
    classes = recorded["classes"]
    threads = config.train.threads if "train.threads" in given else None

    checkpoints = list_checkpoints(folder.checkpoints)
    steps = ", ".join(map(str, checkpoints)) or "none"
    has_export = folder.has_model and not _may_be_bare(folder, config)
    if step is None and not has_export:
        summary = folder.read_summary()
        if summary.status not in ("completed", "collapsed") or summary.step not in checkpoints:
            raise UserError(f"{explain_missing_model(folder)}\nOr choose a checkpoint with --step; it has: {steps}.")
        step = summary.step
        say("The run has no export of its own model, so this is its last checkpoint, which has the final weights.")
    if step is not None and step not in checkpoints:
        raise UserError(f"{folder.path} has no checkpoint at step {step}; it has: {steps}.")
    try:
        if has_export:
            model = timm.create_model(f"local-dir:{model_folder(folder.path)}", pretrained=step is None)
            saved: Any = model.pretrained_cfg
            size, mean, std = saved["input_size"][-1], tuple(saved["mean"]), tuple(saved["std"])
            inputs = InputFormat(size, mean, std, config.data.crop_pct or saved["crop_pct"])
        else:
            source = find_model(config.model)
            inputs = input_format(config, source)
            model = create_model(config, source, inputs, len(classes), load_weights=False)
    except Exception as error:  # timm, json and safetensors each have their own
        raise UserError(f"Cannot load the model of {folder.path}: {error}") from error
    if step is None:
        step = folder.read_summary().step or 0
    else:
        checkpoint = read_checkpoint(checkpoints[step])
        model.load_state_dict(checkpoint.model_ema or checkpoint.model)
    return SavedRun(folder, config, inputs, classes, model.eval(), step, threads)


def _may_be_bare(folder: RunFolder, config: Config) -> bool:
    name = config.model.name or ""
    is_users = ("model", name) in registered() or (name.isidentifier() and not timm.is_model(name))
    return is_users and not folder.outputs.is_file() and not migrations.is_export_of(name, folder.model)


def _load_code(folder: RunFolder, config: Config, recorded: dict[str, Any]) -> None:
    """Imports the run's copy of its code. Raises if that, or a plug-in that it did not import, has changed."""
    code, then = import_user_code(config.imports, Origins(str(folder.config), {})), recorded.get("plugins", {})
    now = hash_plugins(find_plugins(code), [key.partition("/")[2] for key in then])
    changed = [f"the {key.replace('/', ' ')}" for key in then if now.get(key, then[key]) != then[key]]
    if "code_fingerprint" not in recorded and code.modules:
        say("Warning: this run kept no copy of its imported code. If that has changed since, so has the model.")
    elif recorded.get("code_fingerprint") != replace(code, plugins=then).fingerprint:
        changed.append(f"{folder.code}, or an installed package among its imports,")
    if changed:
        raise UserError(f"The code is not that of {folder.path}: {changed[0]} has changed. Restore it, or train again.")


def check_pretrained_code(plan: Plan, device: torch.device) -> None:
    """Raises if a run with code of its own trained the weights, and the code at hand makes another model of them."""
    run = plan.pretrained_run
    if run is None:
        return
    if _may_be_bare(run, run.stored_config()):
        raise UserError(f"The export of {run.path} may be only the model that its entry point wraps. Train it again.")
    if run.read_json(run.data).get("code_fingerprint"):
        with contextlib.suppress(ValueError, RuntimeError), torch.random.fork_rng(devices=[]):  # a plug-in is absent
            check_outputs(timm.create_model(plan.source.name, pretrained=True).to(device).eval(), run)
