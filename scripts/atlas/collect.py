"""Copies the ended trials of the atlas's sweeps into its CSV files: collect.py runs/atlas_norms ...

A trial replaces the row of its arm, rate and seed. Other rows stay, so a study can be run in parts.
"""

import argparse
from pathlib import Path

from studies import FOLDER, STUDIES
from trial_files import as_row, read_rows, write_rows

from normzoo.runs.results import read_results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    results = [result for result in read_results(parser.parse_args().folders) if result.loss is not None]
    for sweep in dict.fromkeys(result.record.sweep for result in results):
        if sweep not in STUDIES:
            parser.error(f"{sweep or 'a lone run'} is none of the atlas's sweeps: {', '.join(STUDIES)}")
        study = STUDIES[sweep]
        rows = read_rows(study.csv) if study.csv.exists() else []
        rows += [as_row(study, result) for result in results if result.record.sweep == sweep]
        arms = list(study.names)
        by_trial = {(arms.index(row["arm"]), float(row["lr"]), int(row["seed"])): row for row in rows}
        FOLDER.mkdir(exist_ok=True)
        write_rows(study.csv, [by_trial[key] for key in sorted(by_trial)])
        print(f"{study.csv}: {len(by_trial)} trials")


if __name__ == "__main__":
    main()
