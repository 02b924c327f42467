"""Runs the trials that a study's CSV file lacks, and adds them as they end: run.py warmup norms

It is the study's `normzoo compare`, except that a config with a row in any of the files is not trained again.
"""

import argparse
from pathlib import Path

from studies import STUDIES, UNFINISHED, Study
from trial_files import Row, as_result, as_row, config_hash, read_rows, write_rows

from normzoo.config.layers import Layer
from normzoo.experiments.comparison import ComparisonRun, Paused
from normzoo.runs.results import Result

SAVE_EVERY = 10  # trials
ALL = STUDIES | UNFINISHED


class RecordedComparison(ComparisonRun):
    def __init__(self, study: Study, out: Path, workers: int | None) -> None:
        super().__init__(study.question(), out, workers, plan_only=False)
        self.study, self.asked = study, dict[str, Row]()

    def train_round(self, by_arm: list[tuple[int, Layer]], phase: str, trials_left: int) -> list[Result]:
        known = {row["config_hash"]: row for study in ALL.values() for row in read_rows(study.csv)}
        hashes = [config_hash(trial.record) for trial in self.plan_round(by_arm).trials]
        missing = [cell for cell, key in zip(by_arm, hashes, strict=True) if key not in known]
        while True:
            for (arm, _), key in zip(by_arm, hashes, strict=True):
                if key in known:
                    self.asked[key] = {"arm": ""} | known[key] | {"arm": self.question.arm_names[arm]}
            if self.asked:
                self.save({row["config_hash"]: row for row in read_rows(self.study.csv)} | self.asked)
            if not missing:
                break
            batch, missing = missing[:SAVE_EVERY], missing[SAVE_EVERY:]
            results = super().train_round(batch, phase, trials_left + len(missing))
            known |= {row["config_hash"]: row for row in map(as_row, results)}
        return [as_result(known[key]) for key in hashes]

    def save(self, rows: dict[str, Row]) -> None:
        places = {name: place for place, name in enumerate(self.study.arms)}

        def order(row: Row) -> tuple[int, int, float]:
            return places.get(row["arm"], len(places)), int(row["seed"]), float(row["optim.lr"])

        write_rows(self.study.csv, sorted(rows.values(), key=order))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=ALL)
    parser.add_argument("--out", type=Path, default=Path("runs/atlas"), help="for the trials' run folders")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    for name in args.studies:
        comparison = RecordedComparison(ALL[name], args.out.absolute() / name, args.workers)
        comparison.state_cost()
        try:
            comparison.tune_and_score()
        except Paused:
            raise SystemExit(1) from None
        comparison.save(comparison.asked)  # without the rows that the study no longer asks for


if __name__ == "__main__":
    main()
