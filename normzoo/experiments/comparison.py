"""A comparison, round by round: each round is a sweep, whose results choose the next one's trials."""

import math
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from ..config.layers import ARM, Layer, as_overrides
from ..config.schema import DataConfig
from ..data.dataset import load_data
from ..errors import UserError
from ..files import write_text
from ..reports.analysis import Analysis, read_analysis
from ..reports.choice import Outcome
from ..reports.sweep_report import SweepReport
from ..runs.comparison import Comparison
from ..runs.records import ENDED
from ..runs.results import Result, read_results
from ..runs.trials import find_runs, label
from ..terminal import duration, say
from .question import Question
from .sweeps.packing import trials_at_a_time
from .sweeps.parameters import as_arguments
from .sweeps.planning import SweepPlan, Trial
from .sweeps.runner import run_trials
from .sweeps.sweep_file import read_sweep_file
from .tuning import LOWEST_RUNG, Choice, Search, tune

_COMMAND = ("${env}", "accelerate", "launch", "--num_processes=1", "--module", "${program}", "train")


class _Arm:
    def __init__(self, settings: Layer, question: Question, tuned_values: list[Layer]) -> None:
        self.settings, self._values = settings, tuned_values
        self._first_lr, min_lr = question.learning_rates(settings)
        lowest = math.ceil(math.log2(min_lr / self._first_lr)) if min_lr else LOWEST_RUNG
        self.search = Search(len(self._values), lowest, question.search)

    def cell(self, choice: Choice, seed: int) -> Layer:
        lr = f"{self._first_lr * 2**choice.rung:.12g}"
        return self.settings | self._values[choice.place] | {"optim.lr": lr, "seed": str(seed)}

    def first_cells(self, seed: int) -> list[Layer]:
        return [self.cell(Choice(place, 0), seed) for place in range(len(self._values))]


class Paused(Exception):
    """A round has trials without a result."""


class ComparisonRun:
    """It keeps no state: each call asks for the same rounds again, and finds the ended ones in the folder."""

    def __init__(self, question: Question, out: Path, workers: int | None, plan_only: bool) -> None:
        self.question, self.out, self.workers, self.plan_only = question, out, workers, plan_only
        self.statuses = Counter[str]()
        self._fixed = dict(question.fixed)
        self._data_records: dict[str, dict[str, Any]] = {}
        self._round, self._seconds = 0, list[float]()

        arms = [_Arm(settings, question, question.tuned_values) for settings in question.arms]
        self._first = self._plan_first(arms)
        if any(question.tuned_values) and not all(any(self._accepted(arm)) for arm in arms):
            # LayerNorm has no α to tune, and is DyT's baseline all the same.
            arms = [arm if any(self._accepted(arm)) else _Arm(arm.settings, question, [{}]) for arm in arms]
            self._first = self._plan_first(arms)
        if self._first.repeats:
            raise UserError("Two of the arms, or two of the values to tune, are the same config in other words.")
        for _, record in self._first.refused:
            say(f"Left out {label(record.parameters)}, because {record.refused}")
        self.arms = [arm for arm in arms if all(self._accepted(arm))]
        if len(self.arms) < 2:
            raise UserError("A comparison needs two arms or more.")
        # Or a cluster would settle `auto` in another way than the machine that plans its rounds.
        if len(precisions := {trial.plan.config.train.precision for trial in self._first.trials}) == 1:
            is_varied = any("train.precision" in arm for arm in question.arms)
            self._fixed |= {} if is_varied else {"train.precision": precisions.pop()}
        self._record = self._checked_record()

    def _plan_first(self, arms: list[_Arm]) -> SweepPlan:
        return self._plan([cell for arm in arms for cell in arm.first_cells(self.question.seed)])

    def _accepted(self, arm: _Arm) -> list[bool]:
        """Returns whether the zoo builds the arm, for each value to tune."""
        planned = [trial.cell for trial in self._first.trials]
        return [self._texts(cell) in planned for cell in arm.first_cells(self.question.seed)]

    def state_cost(self) -> None:
        question, trials = self.question, self._first.trials
        for note in self._first.notes():
            say(note)
        count = len(self.arms) * question.budget
        length = _length(trials, count)
        say(
            f"Comparing {len(self.arms)} arms in at most {count} trials {length}: for each arm up to "
            f"{question.budget - question.seeds} to tune it, and {question.seeds} on fresh seeds.\nFolder: {self.out}"
        )

    def run(self) -> None:
        try:
            self.tune_and_score()
        except Paused:
            return
        SweepReport(read_analysis([self.out]), self.out.name).write(
            self.out / "report.html", self._first.trials[0].plan.config.log
        )

    def tune_and_score(self) -> None:
        self._record.write(self.out)
        self._tune()
        seeds = range(self.question.seed + 1, self.question.seed + 1 + self.question.seeds)
        cells = [(i, arm.cell(arm.search.chosen, seed)) for seed in seeds for i, arm in enumerate(self.arms)]
        self.train_round(cells, "scoring", 0)

    def _checked_record(self) -> Comparison:
        """Raises if the folder is another experiment's, or the baseline or a name fits no arm."""
        record, earlier = self.question.record(), Comparison.read(self.out)
        if earlier is None and any(find_runs(self.out)):
            raise UserError(f"{self.out} holds runs that are no comparison's. Choose another --out.")
        if earlier and (changed := earlier.tuning_differences(record)):
            raise UserError(f"The comparison in {self.out} differs in {'; '.join(changed)}. Choose another --out.")
        results = [Result.planned(trial.record) for trial in self._first.trials]
        Analysis(results, record.baseline, record.names, record)
        dropped = {name: arm for name, arm in (earlier.arms if earlier else {}).items() if name not in record.arms}
        return replace(record, arms=dropped | record.arms)

    def _tune(self) -> None:
        tuning_rounds = self.question.budget - self.question.seeds

        def train(choices: dict[int, Choice]) -> list[Outcome]:
            cells = [(arm, self.arms[arm].cell(choice, self.question.seed)) for arm, choice in choices.items()]
            left = (tuning_rounds - self._round - 1) * len(cells) + self.question.seeds * len(self.arms)
            return [Outcome.of(result) for result in self.train_round(cells, "tuning", left)]

        tune([arm.search for arm in self.arms], tuning_rounds, train)
        wanted = {index: choice for index, arm in enumerate(self.arms) if (choice := arm.search.wanted())}
        if not wanted:
            return
        cells = [(arm, self.arms[arm].cell(choice, self.question.seed)) for arm, choice in wanted.items()]
        # The report chooses among all of the folder's trials, and might want seeds at another learning rate.
        if any(trial.folder.read_summary().status in ENDED for trial in self.plan_round(cells).trials):
            raise UserError(f"{self.out} was tuned with a higher --budget. Raise it, or choose another --out.")
        unfinished = (label(self.arms[arm].settings) or "the config itself" for arm in wanted)
        say(f"The budget ended the tuning of {'; '.join(unfinished)}. A higher --budget carries on from here.")

    def plan_round(self, by_arm: list[tuple[int, Layer]]) -> SweepPlan:
        """Returns a plan with the trials in this order. Each cell comes with its arm's index."""
        plan = self._plan([cell for _, cell in by_arm])
        trials = [(arm, next(t for t in plan.trials if t.cell == self._texts(cell))) for arm, cell in by_arm]
        # So that the first arm stays the baseline, whichever arms a round holds.
        plan.trials = [replace(trial, record=replace(trial.record, position=arm)) for arm, trial in trials]
        return plan

    def train_round(self, by_arm: list[tuple[int, Layer]], phase: str, trials_left: int) -> list[Result]:
        """Returns each cell's result, after running those that have none."""
        self._round += 1
        cells = [cell for _, cell in by_arm]
        plan = self.plan_round(by_arm)
        plan.check_data(self._data_record)
        trials = plan.trials
        waiting = [trial for trial in trials if trial.folder.read_summary().status not in ENDED]
        if waiting and self.plan_only:
            self._write_round([cell for cell, trial in zip(cells, trials, strict=True) if trial in waiting])
            raise Paused
        plugins = plan.packed_plugins()
        plan.write_records()
        if waiting:
            workers = min(self.workers or trials_at_a_time([trial.plan for trial in trials]), len(waiting))
            seconds = fmean(self._seconds or [0]) * (len(waiting) + trials_left) / workers
            say(
                f"Round {self._round}, {phase}"
                + f"; at most about {duration(seconds)} of training left" * bool(seconds)
            )
            self.statuses += run_trials(waiting, workers, plugins)
        results = [read_results([trial.folder.path])[0] for trial in trials]
        if any(result.loss is None for result in results):
            say("Not every trial of this round has a result. The same command carries on from here.")
            raise Paused
        self._seconds += [result.summary.seconds or 0 for result in results if result.status == "completed"]
        return results

    def _data_record(self, config: DataConfig) -> dict[str, Any]:
        if (key := config.model_dump_json()) not in self._data_records:
            self._data_records[key] = load_data(config).record()
        return self._data_records[key]

    def _sweep_file(self, cells: list[Layer]) -> dict[str, Any]:
        words = as_overrides({"config": self.question.config, **self._fixed, "out": self.out})
        return {
            "name": self.out.name,
            "program": "normzoo",
            "method": "grid",
            "metric": {"name": "objective", "goal": "minimize"},
            "command": [*_COMMAND, *words, "${args}"],
            "parameters": {ARM: {"values": cells}},
        }

    def _plan(self, cells: list[Layer]) -> SweepPlan:
        return SweepPlan(read_sweep_file(self._sweep_file(cells), Path("compare")), [], self.out, self.workers)

    def _texts(self, cell: Mapping[str, Any]) -> dict[str, str]:
        return as_arguments({ARM: cell}, "compare")

    def _write_round(self, cells: list[Layer]) -> None:
        path = self.out / f"round-{self._round:02}.yaml"
        write_text(path, yaml.safe_dump(self._sweep_file(cells), sort_keys=False, allow_unicode=True))
        file = shlex.quote(str(path))
        say(f"Round {self._round} has {len(cells)} trials to run. When they have ended, run this command again.")
        say(f"  In a Slurm array: normzoo sweep {file} --shard I/N\n  With agents: wandb sweep {file}")


def _length(trials: list[Trial], count: int) -> str:
    """Says how long such trials are, and what `count` of them cost, as far as that is known without the data."""
    if epochs := [trial.plan.config.train.epochs or 0 for trial in trials if not trial.steps]:
        return f"of up to {max(epochs):g} epochs, whose FLOPs depend on the size of the data"
    flops = [_flops(trial) for trial in trials]
    total = f", {fmean(flops) * count:.2g} FLOPs in all" if all(flops) else ""
    return f"of up to {max(trial.steps for trial in trials):,} updates{total}"


def _flops(trial: Trial) -> float:
    return 3.0 * trial.plan.flops_per_image * trial.plan.config.train.batch_size * trial.steps
