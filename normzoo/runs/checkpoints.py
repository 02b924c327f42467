"""Checkpoints: one file each, written atomically, and read without executing anything."""

import errno
import re
import zipfile
from pathlib import Path

import torch

from ..errors import UserError
from ..files import replacing
from ..terminal import say
from . import migrations
from .records import FORMAT_VERSION, Checkpoint


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """Returns their paths by step, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in folder.glob("step-*.pt"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def checkpoint_name(step: int) -> str:
    return f"step-{step:08}.pt"


def save_checkpoint(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    """Writes it. Afterwards the newest `keep` remain, and the one at its `last_good_step`."""
    folder.mkdir(exist_ok=True)
    for abandoned in folder.glob(".*.partial"):
        abandoned.unlink()
    # Through a file object, so that a full disk is an OSError that says so.
    with replacing(folder / checkpoint_name(checkpoint.step)) as partial, partial.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **vars(checkpoint)}, file)
        except RuntimeError as error:
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    older = [step for step in list_checkpoints(folder) if step <= checkpoint.step]
    for step in set(older[:-keep]) - {checkpoint.last_good_step}:
        (folder / checkpoint_name(step)).unlink()


class DamagedCheckpointError(UserError):
    pass


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not check the archive's checksums
            if archive.testzip() is not None:
                raise ValueError("a checksum fails")
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = state.pop("format_version")
        checkpoint = Checkpoint(**migrations.checkpoint(state)) if version <= FORMAT_VERSION else None
    except Exception as error:  # damage shows as nearly any error
        if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # the file may be sound
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged ({type(error).__name__}).") from None
    if checkpoint is None:
        raise UserError(f"{path} was written by a newer normzoo. Upgrade to read it.")
    return checkpoint


def read_newest_checkpoint(folder: Path) -> Checkpoint | None:
    paths = list(list_checkpoints(folder).values())
    for path in reversed(paths):
        try:
            return read_checkpoint(path)
        except DamagedCheckpointError as error:
            say(f"Warning: {error} Trying the one before.")
    if paths:
        raise UserError(f"Every checkpoint in {folder} is damaged. Remove them to start this run again.")
    return None
