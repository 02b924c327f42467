"""Run by the launcher: several `normzoo` commands in a row, so that the ranks start up once."""

import contextlib
import io
import json
import os
import signal
import sys
from pathlib import Path

import torch

from normzoo.cli import main
from normzoo.data.batches import TrainBatches
from normzoo.errors import UserError
from normzoo.training import launcher, loop

RANK = os.environ["RANK"]
UPDATE, BUILD = loop.train_step, TrainBatches.build


def with_event(event):
    """It happens to the second rank alone."""

    def update(state, examples, lr):
        step = state.step + 1
        assert any(type(module).__name__ == "FSDPBlock" for module in state.model.modules()) == launcher.asks_for_fsdp()
        if RANK == "1" and step == 3 and event == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        if RANK == "1" and step == 3 and event == "nan":
            examples["images"][-1] = torch.nan
        return UPDATE(state, examples, lr)

    return update


def unreadable(self, step):
    if RANK == "1" and step == 3:
        raise UserError("An image is unreadable.")
    return BUILD(self, step)


launcher.FSDP_DEVICES = ("cpu",)  # `fully_shard` itself works over gloo
endings = {}
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    os.environ["ACCELERATE_USE_FSDP"] = str(case.get("fsdp", False))
    loop.train_step = with_event(case.get("event"))
    TrainBatches.build = unreadable if case.get("event") == "unreadable" else BUILD
    with contextlib.redirect_stderr(io.StringIO()) as error:
        endings[name] = [main([word.replace("RANK", RANK) for word in case["arguments"]]), error.getvalue()]
Path(f"endings-{RANK}.json").write_text(json.dumps(endings))
