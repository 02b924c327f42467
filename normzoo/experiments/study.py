"""A study is a list of validated trials, each with its folder. A sweep file makes one, and so does a comparison."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.layers import parse_overrides
from ..config.loading import Origins, load_config
from ..config.plugins import find_plugins, pack_plugins
from ..config.schedule import Schedule
from ..config.schema import ALTERNATIVES, LENGTH_KEYS, WARMUP_KEYS, Config, DataConfig
from ..data.dataset import Data, load_data
from ..data.leaks import ImageKeys
from ..data.settling import expected_train_images
from ..data.trained_on import check_unseen
from ..errors import UserError
from ..evaluation.scores import write_test_scores
from ..reports.sweep_notes import set_aside
from ..runs.comparison import Cell
from ..runs.fingerprints import fingerprints
from ..runs.folder import RunFolder, differences
from ..runs.labels import label
from ..runs.trials import TrialRecord, changes_result, find_runs, identity, settings, with_trial_defaults
from ..tasks import check_requirements
from ..terminal import say, with_progress
from ..training.run import train
from ..training.setup import hardware
from ..training.setup.plan import Built, Plan
from ..training.setup.resolve import is_refusal, resolve
from .proxy_sizes import check_proxies_differ
from .trunks import cooldowns_after, find_trunk
from .workers import Ending, trials_at_a_time

MAX_TRIALS = 10_000
_NAME_LENGTH = 100


@dataclass(frozen=True)
class Trial:
    plan: Plan
    folder: RunFolder
    record: TrialRecord
    schedule: Schedule | None = None  # known once the data's size is
    shorter: tuple[RunFolder, ...] = ()  # the same trial at other lengths
    test: Sequence[str] = ()  # the test set's overrides, if it is to be scored there instead of trained

    @property
    def label(self) -> str:
        return label(self.record.parameters) or self.record.sweep

    @property
    def steps(self) -> int:
        return self.schedule.steps if self.schedule else self.plan.config.train.steps or 0

    @property
    def output(self) -> Path:
        return self.folder.output

    def run(self, load: Callable[[DataConfig], Data]) -> Ending:
        if self.test:
            write_test_scores(self.folder, self.plan.config, self.test, load)
            return Ending("tested", None)
        trunk = find_trunk(self.shorter, self.schedule, self.plan.config.train.cooldowns) if self.schedule else None
        _, summary = train(self.plan, self.folder.path.name, resume=True, replay=trunk, load=load)
        return Ending(summary.status, summary)


def load_cell(arguments: Sequence[str], cell: Cell, origin: str) -> tuple[Config, Origins]:
    name, overrides = split_config([*arguments, *(f"--{key}={text}" for key, text in cell.items())])
    if name is None:
        raise UserError(f"{origin} names no base config. Put --config=FILE in its command, or override config.")
    return load_config(name, overrides, overrides_origin=origin)


class Study:
    """It writes nothing before `write_records`. `adapt` has the last word on each trial's config."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        origin: str,
        out: Path,
        workers: int | None,
        adapt: Callable[["Study", Plan], Plan],
    ) -> None:
        if out.exists() and (not out.is_dir() or RunFolder(out).config.exists()):
            raise UserError(f"{out} is a file or a single run's folder. Choose another --out.")
        self.name, self.arguments, self.origin, self.out = name, arguments, origin, out
        self._workers, self._adapt, self._checked = workers, adapt, dict[str, Built]()
        found = sorted(find_runs(out), key=lambda folder: folder.config.exists())  # of two alike, the later counts
        self.earlier = {folder.path: record for folder in found if (record := TrialRecord.read(folder))}
        self.trials: list[Trial] = []
        self.refused: list[tuple[RunFolder, TrialRecord]] = []
        self.repeats: list[Cell] = []
        self._same_length, self._other_lengths = list[Path](), list[Path]()  # of the trials that have started
        self._outlines: dict[str, tuple[dict[str, Any], ImageKeys]] = {}
        self._inputs: dict[tuple[object, ...], dict[str, Any]] = {}
        self._folders: dict[str, Path] = {}  # of the earlier trials, by their keys
        self._root_varies = False

    def outline(self, config: DataConfig) -> tuple[dict[str, Any], ImageKeys]:
        if (key := config.model_dump_json()) not in self._outlines:
            self._outlines[key] = load_data(config).outline()
        return self._outlines[key]

    def split_of(self, config: DataConfig) -> str:
        return self.outline(config)[0]["val_split"]

    def resolve(self, cell: Cell) -> Plan:
        config, origins = load_cell(self.arguments, cell, self.origin)
        plan = resolve(with_trial_defaults(config, origins, self.name, label(cell)), origins, self._checked)
        if config.train.threads is None:
            threads = 1  # on a CPU never from the number of workers, because it changes the rounding
            if hardware.device_type() != "cpu":
                threads = max(1, hardware.cores_per_process() // (self._workers or trials_at_a_time([plan])))
            plan = replace(plan, config=plan.config.updated("train", threads=threads))
        return self._adapt(self, plan)

    def plan(self, cells: Sequence[Cell]) -> None:
        """Makes these its trials, once each config and model is valid and fits the folder's earlier trials."""
        planned: list[tuple[Plan, TrialRecord]] = []
        self.refused, self.repeats = [], []
        for position, cell in enumerate(with_progress(cells, "Checking the trials", len(cells))):
            try:
                plan = self.resolve(cell)
                planned.append((plan, TrialRecord(self.name, position, cell, plan.config.flat())))
            except UserError as error:
                if not is_refusal(error):
                    raise _in_trial(cell, error) from error.__cause__
                record = TrialRecord(self.name, position, cell, {}, refused=str(error.__cause__))
                self.refused.append((RunFolder(self._new_folder("refused", cell, label(cell))), record))
        if not planned:
            raise UserError(f"The zoo refuses every trial of {self.origin}. The first: {self.refused[0][1].refused}")
        self._root_varies = any(
            len({record.config["data.root"] for record in records if not record.refused}) > 1
            for records in (self.earlier.values(), [record for _, record in planned])
        )
        self._folders = {self.key(record.config): path for path, record in self.earlier.items() if not record.refused}
        trials: dict[str, Trial] = {}
        for plan, record in planned:
            trial = self._scheduled(self._in_folder(plan, record), expected_train_images(plan.config.data))
            if (meaning := self.key(_spelt_out(trial))) in trials:
                self.repeats.append(record.parameters)
                if trials[meaning].folder.config.exists() or not trial.folder.config.exists():
                    continue  # else this spelling is the one that has run
            trials[meaning] = trial
        # Seed by seed, so that a sweep that is cut short has whole grids.
        self.trials = sorted(trials.values(), key=lambda trial: trial.plan.config.seed)
        check_proxies_differ({trial.label: trial.plan for trial in self.trials})
        self._check_base_is_unchanged()

    def key(self, config: dict[str, Any], without: Collection[str] = ()) -> str:
        return identity({key: value for key, value in config.items() if key not in without}, self._root_varies)

    def like(self, trial: Trial, lr: float, seed: int) -> Trial:
        """Returns the trial at another learning rate and seed. It reads no file, so an edit meanwhile is harmless."""
        cell = trial.record.parameters | {"optim.lr": repr(lr), "seed": str(seed)}
        config = trial.plan.config.updated("optim", lr=lr).model_copy(update={"seed": seed})
        config = with_trial_defaults(config, trial.plan.origins, self.name, label(cell))
        record = replace(trial.record, parameters=cell, config=config.flat())
        return self.with_data(self._in_folder(replace(trial.plan, config=config), record))

    def with_data(self, trial: Trial) -> Trial:
        """Checks it against its data, and settles what depends on that and on its shorter runs."""
        config, source = trial.plan.config, trial.plan.source
        weights = (config.model.pretrained and (source.name, source.weights_file), config.diffusion)
        if (key := (config.data.model_dump_json(), weights, trial.plan.code.fingerprint)) not in self._inputs:
            if (run := trial.plan.pretrained_run) is not None:
                check_unseen(run, config.data, *self.outline(config.data))
            check_requirements(config)
            self._inputs[key] = trial.plan.inputs_record(self.outline(config.data)[0])
        trial.folder.check_same_inputs(known := fingerprints(self._inputs[key]))
        if "train.cooldowns" not in trial.plan.origins.of_key:
            others = [self.earlier[path].config for path in self._other_lengths]
            config = cooldowns_after(others, [self.earlier[path].config for path in self._same_length], config)
        shorter = self._by_key_without_length.get(self.key(trial.record.config, LENGTH_KEYS), [])
        record = replace(trial.record, fingerprints=known, config=config.flat())
        trial = Trial(replace(trial.plan, config=config), trial.folder, record, shorter=tuple(shorter))
        return self._scheduled(trial, self._inputs[key]["train_images"])

    @functools.cached_property
    def _by_key_without_length(self) -> dict[str, list[RunFolder]]:
        found: dict[str, list[RunFolder]] = {}
        for path in self._other_lengths:
            found.setdefault(self.key(self.earlier[path].config, LENGTH_KEYS), []).append(RunFolder(path))
        return found

    def _in_folder(self, plan: Plan, record: TrialRecord) -> Trial:
        key = self.key(record.config)
        path = self._folders.get(key) or self._new_folder("trials", record.parameters, key)
        return Trial(replace(plan, config=plan.config.model_copy(update={"out": str(path)})), RunFolder(path), record)

    def _new_folder(self, parent: str, cell: Cell, key: str) -> Path:
        words = re.sub(r"[^\w.+-]+", "_", label(cell).replace("=", "-"), flags=re.ASCII).strip("._-")[:_NAME_LENGTH]
        return self.out / parent / f"{words or 'trial'}_{hashlib.sha256(key.encode()).hexdigest()[:8]}"

    def _scheduled(self, trial: Trial, train_images: int | None) -> Trial:
        if train_images is None:
            return trial
        try:
            schedule = trial.plan.schedule(train_images)
        except UserError as error:
            raise _in_trial(trial.record.parameters, error) from None
        return replace(trial, record=replace(trial.record, warmup_steps=schedule.warmup_steps), schedule=schedule)

    def check_varied(self, cells: Sequence[Cell]) -> None:
        def keys_set_by(arguments: Sequence[str]) -> list[str]:
            config, overrides = split_config(arguments)
            return [*parse_overrides(overrides, self.origin), *["config"] * (config is not None)]

        fixed = keys_set_by(self.arguments)
        for key, text in {pair: None for cell in cells for pair in cell.items()}:
            for name in keys_set_by([f"--{key}={text}"]):
                if name in fixed:
                    raise UserError(f"{self.origin} varies {name}, so an override cannot also set it.")
                if name == "out" or not (changes_result(name) or name == "data.root"):
                    raise UserError(f"{self.origin} varies {name}, which does not change what a run learns.")

    def _outside(self, trials: Iterable[Trial]) -> list[Path]:
        planned = {trial.folder.path for trial in trials} | {folder.path for folder, _ in self.refused}
        return [path for path in self.earlier if path not in planned]

    def dropped(self) -> list[Path]:
        """Returns the folder's other trials that have run, at this length."""
        others = (path for path in self._outside(self.trials) if path not in self._other_lengths)
        return [path for path in others if RunFolder(path).config.exists()]

    def _check_base_is_unchanged(self) -> None:
        """Raises unless each started trial is still what its parameters give, but for its length."""
        for trial in self.trials:
            trial.folder.check_same_inputs({"code": trial.plan.code.fingerprint})
        configs, self._other_lengths = [trial.record.config for trial in self.trials], []
        varying = {key for config in configs for key in config if config[key] != configs[0].get(key)}
        for path in self.dropped():
            record = self.earlier[path]
            try:
                plan = self.resolve(record.parameters)
            except UserError as error:
                raise UserError(f"{path} does not fit this study. Choose another --out.\n{error}") from None
            RunFolder(path).check_same_inputs({"code": plan.code.fingerprint})
            now = plan.config.flat()
            is_same_cell = any(record.parameters.keys() == trial.record.parameters.keys() for trial in self.trials)
            free = () if is_same_cell else varying.union(*(group for group in ALTERNATIVES if varying & set(group)))
            changed = {key for key in (*settings(record.config), *settings(now)) if key not in {*free, *LENGTH_KEYS}}
            if changes := differences(record.config, now, changed.__contains__):
                advice = "Restore it, or choose another --out."
                raise UserError("\n".join([f"The base config has changed since {path} ran. {advice}", *changes]))
            self._other_lengths += [path] * any(record.config[k] != now[k] for k in LENGTH_KEYS if k not in free)
        self._same_length = [p for p in self.earlier if p not in self._other_lengths and RunFolder(p).config.exists()]

    def announce(self) -> None:
        """Says what the command does not show of the trials."""
        firsts = {(t.plan.config.proxy, t.plan.source.architecture): t.plan for t in reversed(self.trials)}
        for (factor, _), plan in reversed(firsts.items()):
            if plan.proxy:
                say(f"With proxy={factor:g}, a trial is {plan.proxy}.")
        for why, name in {trial.plan.built.bottleneck: trial.label for trial in reversed(self.trials)}.items():
            if why:
                say(f"In trials such as {name}, {why}.")
        for reason in dict.fromkeys(record.refused for _, record in self.refused):
            labels = [label(record.parameters) for _, record in self.refused if record.refused == reason]
            say("\n  ".join([f"Left out, because {reason}", *labels]))
        if self._other_lengths:
            say(set_aside(len(self._other_lengths)))
            say("A longer trial carries on from a shorter one under optim.schedule=wsd, if their warmups are equal.")

    def workers(self) -> int:
        return self._workers or trials_at_a_time([trial.plan for trial in self.trials])

    def packed_plugins(self) -> bytes:
        """Returns, for the workers, the plug-ins that the trials use and no `imports` would register there."""
        needed = {key for trial in self.trials for key in trial.plan.code.plugins}
        return pack_plugins(find_plugins(self.trials[0].plan.code), needed)

    def write_records(self, trials: Sequence[Trial], is_whole: bool = True) -> None:
        """Writes these trials' records, and if they are the whole study, updates or clears the others'."""
        records = {trial.folder.path: trial.record for trial in trials} | {f.path: r for f, r in self.refused}
        for path in self._outside(trials) if is_whole else ():
            if list(path.glob("*")) != [RunFolder(path).trial]:
                records[path] = replace(self.earlier[path], is_set_aside=path in self._other_lengths)
                continue
            RunFolder(path).trial.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # another shard was quicker
                path.rmdir()
        for path, record in records.items():
            stored = TrialRecord.read(folder := RunFolder(path), as_stored=True)
            if (record := replace(record, error=stored.error if stored else None).placed(folder)) != stored:
                record.write(folder)


def _spelt_out(trial: Trial) -> dict[str, Any]:
    """Returns the flat config with what its defaults came to, so that two spellings of one trial are equal."""
    config = trial.record.config | trial.plan.built.settled | {"preset": None}
    if schedule := trial.schedule:
        config |= dict.fromkeys(["train.epochs", *WARMUP_KEYS])
        config |= {"train.steps": schedule.steps, "optim.warmup_steps": schedule.warmup_steps}
    return {key: float(value) if type(value) is int and abs(value) < 2**53 else value for key, value in config.items()}


def _in_trial(cell: Cell, error: UserError) -> UserError:
    return UserError(f"{error}\nThat is in the trial {label(cell)}. No trial was run." if cell else str(error))


def split_config(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Returns the last `--config`, and the overrides. Trials always resume, so `--resume` is dropped."""
    name, overrides, words = None, [], iter(arguments)
    for word in words:
        if word == "--config":
            name = next(words, None)
        elif word.startswith("--config="):
            name = word.removeprefix("--config=")
        elif word != "--resume":
            overrides.append(word)
    return name, overrides
