"""Run by the launcher: several `normzoo` commands in a row, so that the ranks start up once."""

import contextlib
import io
import json
import os
import signal
import sys
from pathlib import Path

import torch
from accelerate import Accelerator

from normzoo.cli import main
from normzoo.data.batches import TrainBatches
from normzoo.errors import UserError
from normzoo.training import launcher
from normzoo.training.learner import Learner

RANK = os.environ["RANK"]
UPDATE, BUILD = Learner.update, TrainBatches.build


def with_event(event):
    """It happens to the second rank alone."""

    def update(self, step, examples, lr):
        assert any(type(module).__name__ == "FSDPBlock" for module in self.model.modules()) == launcher.asks_for_fsdp()
        if RANK == "1" and step == 3 and event == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        if RANK == "1" and step == 3 and event == "nan":
            examples["images"][-1] = torch.nan
        return UPDATE(self, step, examples, lr)

    return update


def unreadable(self, step):
    if RANK == "1" and step == 3:
        raise UserError("An image is unreadable.")
    return BUILD(self, step)


launcher.FSDP_DEVICES = ("cpu",)  # `fully_shard` itself works over gloo
Accelerator.end_training = lambda self: None  # a process group cannot be made twice
endings = {}
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    os.environ["ACCELERATE_USE_FSDP"] = str(case.get("fsdp", False))
    Learner.update = with_event(case.get("event"))
    TrainBatches.build = unreadable if case.get("event") == "unreadable" else BUILD
    with contextlib.redirect_stderr(io.StringIO()) as error:
        endings[name] = [main([word.replace("RANK", RANK) for word in case["arguments"]]), error.getvalue()]
Path(f"endings-{RANK}.json").write_text(json.dumps(endings))
torch.distributed.destroy_process_group()
