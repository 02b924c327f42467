"""The benchmarks' search for the peer's best flags, on a made-up machine."""

import itertools
import math
import runpy
import subprocess

import pytest
from helpers import ROOT

FACTORS = {"--amp": 2.0, "--slow": 0.9, "--broken": None, "--fused": 1.1}
choose_flags = runpy.run_path(str(ROOT / "scripts/measuring.py"))["choose_flags"]


@pytest.mark.parametrize("drift", [0.97, 1.03])
def test_one_noisy_moment_does_not_change_the_chosen_flags(drift):
    for noisy_run in range(20):

        def speed(flags, runs=itertools.count(), noisy_run=noisy_run):  # noqa: B008
            run = next(runs)
            if "--broken" in flags:
                raise subprocess.SubprocessError("no such flag")
            return math.prod(map(FACTORS.get, flags)) * drift**run * (0.3 if run == noisy_run else 1)

        assert choose_flags(list(FACTORS), speed) == ["--amp", "--fused"]
