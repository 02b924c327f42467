"""Runs the trials that a study's CSV file lacks, and adds them as they end: run.py warmup norms

It is the study's `normzoo compare`, except that a config with a row in any of the files is not trained again.
"""

import argparse
from pathlib import Path

from studies import STUDIES, Study
from trial_files import Row, as_result, as_row, config_hash, read_rows, write_rows

from normzoo.experiments.comparison import ComparisonRun
from normzoo.experiments.sweeps.planning import Trial
from normzoo.reports.choice import Outcome
from normzoo.runs.results import read_results


class RecordedComparison(ComparisonRun):
    def __init__(self, study: Study, out: Path, workers: int | None) -> None:
        super().__init__(study.question(), out, workers, plan_only=False)
        self.study, self.asked = study, dict[str, Row]()
        self._known = {row["config_hash"]: row for study in STUDIES.values() for row in read_rows(study.csv)}

    def outcome(self, trial: Trial) -> Outcome | None:
        key = config_hash(trial.record)
        if key not in self._known:
            if super().outcome(trial) is None:
                return None
            self._known[key] = as_row(read_results([trial.folder.path])[0])
        self.asked[key] = {"arm": ""} | self._known[key] | {"arm": self.question.arm_names[int(trial.record.position)]}
        self.save({row["config_hash"]: row for row in read_rows(self.study.csv)} | self.asked)
        return Outcome.of(as_result(self._known[key]))

    def save(self, rows: dict[str, Row]) -> None:
        places = {name: place for place, name in enumerate(self.study.arms)}

        def order(row: Row) -> tuple[int, int, float]:
            return places.get(row["arm"], len(places)), int(row["seed"]), float(row["optim.lr"])

        write_rows(self.study.csv, sorted(rows.values(), key=order))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--out", type=Path, default=Path("runs/atlas"), help="for the trials' run folders")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    for name in args.studies:
        comparison = RecordedComparison(STUDIES[name], args.out.absolute() / name, args.workers)
        comparison.state_cost()
        if not comparison.tune_and_score():
            raise SystemExit(1)
        comparison.save(comparison.asked)  # without the rows that the study no longer asks for


if __name__ == "__main__":
    main()
