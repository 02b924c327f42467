"""The run folder: the record of a run, of which wandb is only a mirror."""

import functools
import json
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from ..config.loading import load_config
from ..config.plugins import find_plugins, hash_plugins
from ..config.schema import Config
from ..config.user_code import COPY_FOLDER, UserCode, read_copy
from ..errors import UserError
from ..files import naming_file, write_text
from . import migrations
from .fingerprints import Fingerprints, conflicts, fingerprints
from .records import FORMAT_VERSION, Summary, by_block

_LOCK = ".lock"
# These may differ on resume: they change where a run reads and what it reports, or at most its rounding.
_MAY_CHANGE_ON_RESUME = re.compile(
    r"(applied_)?preset"  # a label: its options are in the model's keys
    r"|(log|monitor)\..*|diffusion\.(?!objective).*|data\.(root|download|mirror|cache|workers|max_overlap)"
    r"|data\.(train_split|val_split|split_column|labels)"  # like diffusion.vae, these are known by their fingerprints
    r"|train\.(threads|compile|graph|grad_checkpointing|eval_every|checkpoint_(every|minutes)|keep_checkpoints)"
    r"|train\.cooldowns"
)


class FolderInUseError(UserError):
    pass


@functools.cache
def may_change_on_resume(key: str) -> bool:
    return bool(_MAY_CHANGE_ON_RESUME.fullmatch(key))


def differences(old: Mapping[str, Any], new: Mapping[str, Any], matters: Callable[[str], bool]) -> list[str]:
    """Returns a line for each key in which two flat configs differ."""
    keys = [key for key in dict.fromkeys([*old, *new]) if old.get(key) != new.get(key) and matters(key)]
    return [f"  {key}: {old.get(key)!r} then, {new.get(key)!r} now" for key in keys]


def strict(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, with null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _logged_lr(line: bytes) -> float:
    """Spares a large sweep's report the parsing of every probe. Rounded, so that equal learning rates tie."""
    return float("%.9g" % float(line.partition(b'"lr": ')[2].partition(b",")[0]))  # noqa: UP031


def fresh_folder(name: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
    Path("runs").mkdir(exist_ok=True)
    path, attempt = Path("runs", stem), 1
    while True:
        try:
            path.mkdir()
            return path.absolute()
        except FileExistsError:
            attempt += 1
            path = Path("runs", f"{stem}-{attempt}")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.data = path / "data.json"
        self.checkpoints = path / "checkpoints"
        self.trunk = path / "trunk"
        self.test = path / "test.json"
        self.model = path / "model"
        self.outputs = path / "outputs.json"
        self.code = path / COPY_FOLDER
        self.report = path / "report.html"
        self.samples = path / "samples"
        self.trial = path / "trial.json"
        self.diagnosis = path / "diagnosis.json"
        self.output = path / "output.txt"
        self._lock: BaseFileLock | None = None

    @property
    def has_model(self) -> bool:
        return (self.model / "config.json").is_file() and any(self.model.glob("*.safetensors"))

    def read_summary(self) -> Summary:
        """Returns an `unfinished` one for a run that is under way, or was killed."""
        return Summary.from_json(self.read_json(self.summary)) if self.summary.exists() else Summary()

    def check_available(self, resume: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"out: {self.path} is a file, not a folder.")
        if self.config.exists():
            if not resume:
                raise UserError(f"{self.path} already holds a run. Continue it with --resume, or choose another out.")
        elif any(
            path.exists()
            for path in (self.metrics, self.summary, self.data, self.checkpoints, self.model, self.report, self.samples)
        ):
            raise UserError(f"{self.path} has files that a run would overwrite. Choose another out.")

    def claim(self, resume: bool) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.path / _LOCK)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise FolderInUseError(f"Another run is using {self.path}.") from None
        try:
            self.check_available(resume)
        except UserError:
            self.release()
            raise
        for file in (self.config, self.metrics, self.summary, self.data, self.report):
            for abandoned in self.path.glob(f".{file.name}.*.partial"):
                abandoned.unlink(missing_ok=True)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
        self._lock = None

    def stored_config(self, overrides: Sequence[str] = ()) -> Config:
        """Imports nothing that it names."""
        if not self.config.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml.")
        return migrations.config(*load_config(str(self.config), overrides))

    def with_stored_precision(self, config: Config) -> Config:
        """Gives a run that is requeued on other hardware the precision that `auto` gave it at first."""
        if config.train.precision != "auto" or not self.config.is_file():
            return config
        return config.updated("train", precision=self.stored_config().train.precision)

    def begin(self, config: Config, data_record: dict[str, Any], code: UserCode) -> Summary:
        """Writes the config, the code and the data's record, which must fit a resumed run's. Returns its summary."""
        if self.config.exists():
            self.check_same(config, data_record)
        elif code.files and self.code.exists():
            raise UserError(f"The run would copy its imports into {self.code}, which exists. Choose another out.")
        summary = self.read_summary()
        if not summary.has_ended:
            if self.data.exists() and any(self.checkpoints.glob("step-*.pt")):  # the record is of the run's start
                data_record = {"code_fingerprint": code.fingerprint} | self.read_json(self.data)
            write_text(self.config, config.to_yaml())
            code.save(self.code)
            self.write_json(self.data, data_record)
        return summary

    def check_same(self, config: Config, data_record: dict[str, Any], free: Sequence[str] = ()) -> None:
        if changes := differences(
            self.stored_config().flat(), config.flat(), lambda key: not (may_change_on_resume(key) or key in free)
        ):
            raise UserError("\n".join([f"The config differs from that of the run in {self.path}:", *changes]))
        self.check_same_inputs(fingerprints(data_record))

    def check_same_inputs(self, now: Fingerprints) -> None:
        if self.data.exists() and (changed := conflicts(fingerprints(self.read_json(self.data)), now)):
            copy = f" The run's own code is in {self.code}." * self.code.is_dir()
            raise UserError(
                f"{changed[0]} which the run in {self.path} started with. Undo the change, or choose another out.{copy}"
            )

    def check_code(self, code: UserCode, imports: Sequence[str]) -> None:
        """Raises if a file, package or plug-in that the run used has changed. `code` was loaded from `imports`."""
        recorded, own_imports = self.read_json(self.data), self.stored_config().imports
        plugins = recorded.get("plugins", {})
        then = plugins | (read_copy(own_imports, self.code).hashes if self.code.is_dir() else {})
        now = code.hashes | hash_plugins(find_plugins(code), [key.partition("/")[2] for key in plugins])
        names = [name for name in then if now.get(name, then[name]) != then[name]]
        changed = [code.files[name].path if name in code.files else f"the {name.replace('/', ' ')}" for name in names]
        fingerprint = replace(code, plugins=plugins).fingerprint
        if imports == own_imports and recorded.get("code_fingerprint", fingerprint) != fingerprint:
            changed.append(f"{self.code}, or an installed package among its imports,")
        if changed:
            copy = f", or import the run's copy, in {self.code}" * (bool(names) and names[0] in code.files)
            raise UserError(
                f"The code is not that of {self.path}: {changed[0]} has changed since that run, so its weights may "
                f"compute another function. Restore it{copy}."
            )

    def read_json(self, path: Path) -> dict[str, Any]:
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {path}: {error}. If it is damaged, remove it.") from None
        if not isinstance(content, dict):
            raise UserError(f"Cannot read {path}: it holds no JSON object.")
        if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer normzoo. Upgrade to read it.")
        return content

    def write_json(self, path: Path, content: dict[str, Any]) -> None:
        write_text(path, json.dumps(strict(content), indent=2, allow_nan=False) + "\n")

    def log(self, metrics: dict[str, Any]) -> None:
        with naming_file(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(strict(metrics), allow_nan=False) + "\n")

    def read_metrics(self, count: int | None = None) -> list[dict[str, Any]]:
        """Returns the first `count` lines, or all but a last one that a kill cut short."""
        content = self.metrics.read_bytes() if self.metrics.exists() else b""
        try:
            return [json.loads(line) for line in content.split(b"\n")[:-1][:count]]
        except ValueError as error:
            raise UserError(f"{self.metrics} is damaged: {error}.") from None

    def last_probes(self, clip_grad: float | None = None) -> dict[str, Any]:
        """Returns the last line of the metrics that has probes, if any has.

        Its update ratios are those of the last probe at the highest learning rate, at `update_ratio_step`:
        at the end of a decay, updates are next to nothing. Given the run's `clip_grad`, it also has
        `grad_norm_init`: the first step's gradients, as they were before that clipping.
        """
        content = self.metrics.read_bytes() if self.metrics.exists() else b""
        lines = [line for line in reversed(content.split(b"\n")[:-1]) if b'"blocks/' in line]
        try:
            updates = [line for line in lines if b'"monitor/update_ratio"' in line]
            peak = json.loads(max(updates, key=_logged_lr, default=b"{}"))
            last, first = map(json.loads, (lines[0], lines[-1])) if lines else ({}, {})
        except ValueError as error:
            raise UserError(f"{self.metrics} is damaged: {error}.") from None
        last |= {key: value for key, value in peak.items() if "/update_ratio" in key}
        if clip_grad is not None and first.get("step") == 1 and (norm := first.get("train/grad_norm")):
            clipped, factor = by_block(first, "grad_norm"), max(1, norm / (clip_grad or norm))
            last |= {f"blocks/grad_norm_init/{block:02}": value * factor for block, value in clipped.items()}
        return last | ({"update_ratio_step": peak["step"]} if peak else {})

    def write_metrics(self, lines: Iterable[dict[str, Any]]) -> None:
        write_text(self.metrics, "".join(json.dumps(line) + "\n" for line in lines))
