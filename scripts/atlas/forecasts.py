"""Runs `normzoo inspect --lr-range` on each arm that the forecast is fitted or scored on: forecasts.py [SWEEP ...]

An arm that has a row in forecast.csv is not run again.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from studies import FORECASTS, STUDIES, Study
from trial_files import Row, read_rows, write_rows

from normzoo.cli import main as normzoo
from normzoo.experiments.sweeps.sweep_file import read_sweep_file


def forecast(study: Study, arm: str) -> Row:
    options = [*read_sweep_file(study.sweep).fixed_arguments, *arm.split(), "--seeds=1", "--no-sharpness"]
    options.append("--train.threads=1")  # as a trial has, so that their times compare
    with tempfile.TemporaryDirectory() as out:
        started = time.monotonic()
        if normzoo(["inspect", *options, "--lr-range", f"--out={out}"]):
            raise SystemExit(f"inspect failed on {arm}")
        seconds = time.monotonic() - started
        (variant,) = json.loads(Path(out, "inspect.json").read_text())["variants"].values()
    rates = {"forecast": variant["forecast"]["largest_stable_rate"], "breaks_at": variant["lr_range"]["breaks_at"]}
    rounded = {name: rate and f"{rate:.3g}" for name, rate in rates.items()}
    return {"sweep": study.sweep, "arm": arm, **rounded, "seconds": f"{seconds:.1f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [sweep for sweep, study in STUDIES.items() if study.forecast]
    parser.add_argument("sweeps", nargs="*", default=known)
    sweeps = parser.parse_args().sweeps
    if not set(sweeps) <= set(known):
        parser.error(f"choose from {', '.join(known)}")
    rows = read_rows(FORECASTS) if FORECASTS.exists() else []
    done = {(row["sweep"], row["arm"]) for row in rows}
    for study in map(STUDIES.__getitem__, sweeps):
        for arm in dict.fromkeys(row["arm"] for row in read_rows(study.csv)):
            if (study.sweep, arm) not in done:
                rows.append(forecast(study, arm))
                write_rows(FORECASTS, rows)


if __name__ == "__main__":
    main()
