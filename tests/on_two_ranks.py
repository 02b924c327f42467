"""Run by the launcher: several `normzoo` commands in a row, so that the ranks start up once."""

import contextlib
import io
import json
import os
import signal
import sys
from pathlib import Path

import torch
from helpers import before_each_step

from normzoo.cli import main
from normzoo.data.batches import TrainBatches
from normzoo.errors import UserError
from normzoo.training.distributed import launcher
from normzoo.training.updating import skipping

RANK = os.environ["RANK"]
CROP = TrainBatches.crop


def with_event(event):
    """It happens to the second rank alone."""

    def act(step, state, examples):
        assert any(type(module).__name__ == "FSDPBlock" for module in state.model.modules()) == launcher.asks_for_fsdp()
        if RANK == "1" and step == 3 and event == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        if RANK == "1" and step == 3 and event == "nan":
            examples["images"][-1] = torch.nan

    return before_each_step(act)


def unreadable(self, step):
    if RANK == "1" and step == 3:
        raise UserError("An image is unreadable.")
    return CROP(self, step)


launcher.FSDP_DEVICES = ("cpu",)  # `fully_shard` itself works over gloo
endings = {}
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    os.environ["ACCELERATE_USE_FSDP"] = str(case.get("fsdp", False))
    skipping.SYNCHRONOUS_DEVICES = () if case.get("queues") else ("cpu",)
    TrainBatches.crop = unreadable if case.get("event") == "unreadable" else CROP
    with with_event(case.get("event")), contextlib.redirect_stderr(io.StringIO()) as error:
        endings[name] = [main([word.replace("RANK", RANK) for word in case["arguments"]]), error.getvalue()]
Path(f"endings-{RANK}.json").write_text(json.dumps(endings))
