"""A comparison, from its question to its report: a study whose trials a search chooses."""

import itertools
import shlex
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import yaml

from ..config.layers import ARM, COMMAND_LINE, as_overrides, parse_overrides
from ..config.schedule import WSD_DECAY
from ..errors import UserError
from ..evaluation.scores import needs_test_scores
from ..files import write_text
from ..reports.analysis import Analysis
from ..reports.sweep_report import write_study_report
from ..runs.comparison import Cell, Comparison
from ..runs.grouping import DEPTH_KEYS
from ..runs.labels import label
from ..runs.results import Result
from ..runs.trials import find_runs
from ..terminal import say
from ..training.setup.resolve import is_refusal
from . import holdout
from .agenda import Agenda, Arm
from .question import Question, as_cell, without_lr
from .runner import Queue, run_trials
from .study import Study, Trial, load_cell, split_config

_ROUND = {"program": "normzoo", "method": "grid", "metric": {"name": "objective", "goal": "minimize"}}
_COMMAND = ("${env}", "accelerate", "launch", "--num_processes=1", "--module", "${program}", "train")


class ComparisonRun:
    """Creating it refuses what cannot be compared, and touches neither the data nor the folder."""

    def __init__(
        self,
        question: Question,
        out: Path,
        workers: int | None,
        margin: float | None,
        baseline: str | None,
        names: Mapping[str, str],
    ) -> None:
        self.question, self.out, self.statuses = question, out, Counter[str]()
        fixed = as_overrides(question.fixed)
        self.study = Study(out.name, fixed, COMMAND_LINE, out, workers, lambda _, plan: holdout.for_comparison(plan))
        self.seed = load_cell(fixed, question.start | question.settings[0], COMMAND_LINE)[0].seed
        order = list(map(without_lr, question.arms))
        asked = (self.seed, question.varied, list(question.tuned[0]), margin, baseline, dict(names), question.named)
        self.record = Comparison(*asked, order, question.settings, name=out.name, id=uuid.uuid4().hex[:12])
        self.study.check_varied([*order, *question.settings, *question.tuned])
        earlier = Comparison.read(out)
        if earlier is None and any(find_runs(out)):
            raise UserError(f"{out} holds runs that are no comparison's. Choose another --out.")
        if earlier:
            self.record.after(earlier, out)  # raises first, as its message is the clearest

        self._cells: dict[Arm, list[Cell]] = {}
        self._groups: list[tuple[str, list[Arm]]] = []
        latest: dict[int, Arm] = {}
        starts = [
            [load_cell(fixed, question.start | setting | arm, COMMAND_LINE)[0].optim.lr for arm in question.arms]
            for setting in question.settings
        ]
        if not all(map(all, starts)):
            raise UserError("The grid of learning rates starts at optim.lr, so that must be above 0.")
        for setting, lrs in zip(question.settings, starts, strict=True):
            arms = [Arm(setting | cell, {}, lrs[place], latest.get(place)) for place, cell in enumerate(order)]
            self._cells |= {arm: self._first_cells(arm.cell, max(map(max, starts))) for arm in arms}
            self._groups.append((question.search, [arm for arm in arms if self._accepts(self._cells[arm][0])]))
            latest |= {place: arm for place, arm in enumerate(arms) if arm in self._groups[-1][1]}
        self._plan()
        if self.study.repeats:
            raise UserError(f"{self._named(self.study.repeats[0])} is the same config as another, in other words.")
        self._add_controls(self._checked_baselines())
        if earlier:
            self.record = self.record.after(earlier, out)
            if baseline is None and earlier.order and earlier.order[0] not in order:
                say(f"The earlier baseline, {self._named(earlier.order[0])}, is not among these arms, but stays.")

    def _named(self, cell: Cell) -> str:
        own = label({key: text for key, text in without_lr(cell).items() if key != "seed"})
        return own or self.record.name_of(cell) or "the config itself"

    def _accepts(self, cell: Cell) -> bool:
        try:
            return bool(self.study.resolve(cell))
        except UserError as error:
            return not is_refusal(error)  # planning reports a mistake

    def _first_cells(self, arm: Cell, lr: float) -> list[Cell]:
        """Returns one for each combination of the tuned keys that it takes. LayerNorm has no α to tune, say."""
        keys, end = list(self.question.tuned[0]), {"optim.lr": repr(lr), "seed": str(self.seed)}
        for taken in (each for size in range(len(keys), 0, -1) for each in itertools.combinations(keys, size)):
            values = dict.fromkeys(tuple(cell[key] for key in taken) for cell in self.question.tuned)
            cells = [arm | dict(zip(taken, own, strict=True)) | end for own in values]
            if any(map(self._accepts, cells)):
                return sorted(cells, key=lambda cell: not self._accepts(cell))
        return [arm | end]

    def _plan(self) -> None:
        self.study.plan([cell for cells in self._cells.values() for cell in cells])
        for arm, cells in self._cells.items():
            own = [trial for trial in self.study.trials if trial.record.parameters in cells]
            arm.firsts = {Result.planned(trial.record).values_of(self.record.tuned): trial for trial in own}

    def _checked_baselines(self) -> list[Arm]:
        """Returns the baseline of each setting, as the report will find it."""
        question, trials = self.question, self.study.trials
        for key in (key for key in self.record.tuned if not any(key in trial.record.parameters for trial in trials)):
            self.study.plan([self._cells[self._groups[0][1][0]][0] | {key: question.tuned[0][key]}])  # says why
            raise UserError(f"--tune: no arm takes {key} together with the other keys.")
        for arm, cells in self._cells.items() if self.record.baseline is None else ():
            if not arm.firsts and self.record.arm_place(arm.cell) == 0:
                why = next(record.refused for _, record in self.study.refused if record.parameters in cells)
                raise UserError(f"The baseline, {self._named(arm.cell)}, is refused: {why}")
        records = [replace(trial.record, comparison=self.record, phase="tuning") for trial in trials]
        self._planned = Analysis(list(map(Result.planned, records)), self.record.baseline, self.record.names)
        baselines = []
        for setting in self._planned.settings:
            where, baseline = f" with {setting.title}" * bool(setting.values), setting.baseline
            if baseline is None or len(setting.designs) < 2:
                why = "".join(f" {self._named(r.parameters)} is refused: {r.refused}" for _, r in self.study.refused)
                raise UserError(f"A comparison needs two arms or more{where}, its baseline among them.{why}")
            if unlike := [arm.name for arm in setting.designs if not arm.is_comparable_with(baseline)]:
                raise UserError(f"{unlike[0]} and {baseline.name} have losses of different things. Use --across.")
            if len({arm.typical.model for arm in setting.designs}) > 1 and setting.control is None:
                baselines += [arm for arm, own in self._cells.items() if baseline.typical.record.parameters in own]
        return baselines

    def _add_controls(self, baselines: list[Arm]) -> None:
        controls = []
        for baseline in baselines:
            first = next(iter(baseline.firsts.values())).plan
            stages, depth = (first.built.settled.get(f"model.{key}") for key in ("depths", "depth"))
            is_fixed = first.config.model.pretrained or any(key in DEPTH_KEYS for key in self.record.tuned)
            if is_fixed or max(stages or [depth or 1]) == 1:
                continue
            cut = as_cell(as_overrides({"model.depths": [1] * len(stages)} if stages else {"model.depth": 1}))
            if cells := [cell | cut for cell in self._cells[baseline] if self._accepts(cell | cut)]:
                controls.append(Arm(baseline.cell | cut, {}, baseline.first_lr, baseline))
                self._cells[controls[-1]] = cells
        if controls:
            self._plan()  # a control that two settings share is planned once
        self._groups += [("near", [control]) for control in controls if control.firsts]
        self.record = replace(self.record, controls=[control.cell for control in controls if control.firsts])

    def state_cost(self) -> None:
        question, settings, trials = self.question, self._planned.settings, self.study.trials
        self.study.announce()
        count = sum(len(arms) for _, arms in self._groups) * (question.tuning_trials + question.seeds)
        what = f"{max(len(setting.designs) for setting in settings)} arms"
        what += f" in {len(settings)} settings" * (len(settings) > 1)
        what += ", with a one-block control," * bool(self.record.controls)
        baselines = "; ".join(dict.fromkeys(setting.baseline.name for setting in settings if setting.baseline))
        say(
            f"Comparing {what} in at most {count} trials {_length(trials, count)}: for each arm up to "
            f"{question.tuning_trials} to tune it, and {question.seeds} on fresh seeds."
        )
        say(f"Baseline: {baselines}\nFolder: {self.out}")

    def run(self, test: bool, plan_only: bool) -> None:
        study = self.study
        for trial in study.trials:  # so that a mistake in the last setting shows before the first one trains
            study.with_data(trial)
        datas = {trial.plan.config.data.model_dump_json(): trial.plan.config.data for trial in study.trials}
        tests = {key: holdout.overrides_for_test(data, study.split_of) for key, data in datas.items() if test}
        plugins = study.packed_plugins()
        self.record.write(self.out)
        agenda = Agenda(study, self.question, self.seed, self._groups)
        study.write_records([*agenda.found, *agenda.due * plan_only])
        if agenda.due and not plan_only:
            self.statuses += run_trials(agenda, study.workers(), plugins)
        if names := [self._named(arm.cell) for arm in agenda.over_budget]:
            say(f"The budget ended the tuning of {'; '.join(names)}. A higher --budget carries on from here.")
        if agenda.due and plan_only:
            return self._write_round(agenda.due)
        if agenda.due:
            return say("Not every trial has a result. The same command carries on from here.")
        untested = [
            replace(trial, test=tests[trial.plan.config.data.model_dump_json()])
            for trial in agenda.scoring
            if test and needs_test_scores(trial.folder, trial.plan.config)
        ]
        self.statuses += run_trials(Queue(untested), study.workers(), plugins)
        if not self.statuses["interrupted"]:
            write_study_report(self.out, study.trials[0].plan.config.log)

    def _write_round(self, due: list[Trial]) -> None:
        """Writes a sweep file for each base config among the trials."""
        fixed = self.question.fixed | {"out": str(self.out)}
        # Or a cluster would settle `auto` in another way than the machine that plans its rounds.
        precisions = {trial.plan.config.train.precision for trial in self.study.trials}
        if len(precisions) == 1 and not any("train.precision" in t.record.parameters for t in self.study.trials):
            fixed |= {"train.precision": precisions.pop()}
        head = {"name": self.out.name, **_ROUND, "command": [*_COMMAND, *as_overrides(fixed), "${args}"]}
        for config in dict.fromkeys(trial.record.parameters.get("config") for trial in due):
            cells = [trial.record.parameters for trial in due if trial.record.parameters.get("config") == config]
            arms = [parse_overrides(split_config(as_overrides(cell))[1]) for cell in cells]
            parameters = ({"config": {"value": config}} if config else {}) | {ARM: {"values": arms}}
            text = yaml.safe_dump(head | {"parameters": parameters}, sort_keys=False, allow_unicode=True)
            paths = (self.out / f"round-{number:02}.yaml" for number in itertools.count(1))
            path = next(path for path in paths if not path.exists() or path.read_text(encoding="utf-8") == text)
            write_text(path, text)
            file = shlex.quote(str(path))
            say(f"Round {int(path.stem.partition('-')[2])} has {len(cells)} trials to run.")
            say(f"  In a Slurm array: normzoo sweep {file} --shard I/N\n  With agents: wandb sweep {file}")
        say("When they have ended, run this command again.")


def _length(trials: list[Trial], count: int) -> str:
    """Says how long such trials are, and what `count` of them cost, as far as that is known without the data."""
    if epochs := [trial.plan.config.train.epochs or 0 for trial in trials if not trial.steps]:
        return f"of up to {max(epochs):g} epochs, whose FLOPs depend on the size of the data"
    flops = [3 * trial.plan.flops_per_image * trial.plan.config.train.batch_size * trial.steps for trial in trials]
    forks = 1 + sum(trials[0].plan.config.train.cooldowns) * WSD_DECAY
    total = f", {fmean(flops) * forks * count:.2g} FLOPs in all" if all(flops) else ""
    return f"of up to {max(trial.steps for trial in trials):,} updates{total}"
