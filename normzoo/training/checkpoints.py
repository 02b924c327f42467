"""Checkpoints: one file each, written atomically, and read without executing anything."""

import errno
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..errors import UserError
from ..files import replacing
from ..terminal import say
from .run_folder import FORMAT_VERSION


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in folder.glob("step-*.pt"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def checkpoint_name(step: int) -> str:
    return f"step-{step:08}.pt"


def save_checkpoint(folder: Path, state: dict[str, Any], keep: int) -> None:
    """Afterwards the newest `keep` remain, and the one at the state's `last_good_step`."""
    folder.mkdir(exist_ok=True)
    for abandoned in folder.glob(".*.partial"):
        abandoned.unlink()
    # Through a file object, so that a full disk is an OSError that says so.
    with replacing(folder / checkpoint_name(state["step"])) as partial, partial.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **state}, file)
        except RuntimeError as error:
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    older = [step for step in list_checkpoints(folder) if step <= state["step"]]
    for step in set(older[:-keep]) - {state["last_good_step"]}:
        (folder / checkpoint_name(step)).unlink()


class DamagedCheckpointError(UserError):
    pass


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not check the archive's checksums
            if archive.testzip() is not None:
                raise ValueError("a checksum fails")
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = state["format_version"]
    except Exception as error:  # damage shows as nearly any error
        if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # the file may be sound
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged ({type(error).__name__}).") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer normzoo. Upgrade to read it.")
    return state


def read_newest_checkpoint(folder: Path) -> dict[str, Any] | None:
    paths = list(list_checkpoints(folder).values())
    for path in reversed(paths):
        try:
            return read_checkpoint(path)
        except DamagedCheckpointError as error:
            say(f"Warning: {error} Trying the one before.")
    if paths:
        raise UserError(f"Every checkpoint in {folder} is damaged. Remove them to start this run again.")
    return None
