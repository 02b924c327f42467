"""Times a training step of each design of the atlas against its family's plain one, in turns on one core.

It times the families that the file lacks a design of, and needs a quiet machine.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from stepping import Trainer, median_ratio, time_in_turns
from studies import COSTS, DESIGNS
from trial_files import read_rows, write_rows

TURNS = 15


def time_against(plain: str) -> dict[str, str]:
    trainers = {
        name: Trainer(study.config, [*study.overrides, *study.arms[name].split(), "train.threads=1"])
        for name, study, _, timed_against in DESIGNS
        if timed_against == plain
    }
    times = time_in_turns(trainers, TURNS)
    return {name: f"{median_ratio(own, times[plain]):.3f}" for name, own in times.items()}


def main() -> None:
    ratios = {row["arm"]: row["step_time"] for row in read_rows(COSTS)}
    for design in DESIGNS:
        if design.name not in ratios:
            ratios |= time_against(design.timed_against)
    write_rows(COSTS, ({"arm": design.name, "step_time": ratios[design.name]} for design in DESIGNS))


if __name__ == "__main__":
    main()
