"""Mirrors a run to wandb. Whatever goes wrong there costs a warning, never the run."""

import contextlib
import functools
import io
import os
import shlex
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from ..config.schema import LogConfig
from ..files import write_text
from ..internals import has_wandb_netrc_entry
from ..terminal import say
from .folder import strict

INIT_TIMEOUT_SECONDS = 15.0
FINISH_TIMEOUT_SECONDS = 60.0
_MODE_ALIASES = {"dryrun": "offline", "run": "online"}


def _is_logged_in() -> bool:
    """Looks where wandb does. `wandb.login` would tell too, but makes a request."""
    import wandb

    settings = wandb.setup().settings
    return bool(settings.api_key or settings.identity_token_file or has_wandb_netrc_entry(settings.base_url))


class Tracker:
    def __init__(self, log: LogConfig, config: dict[str, Any], folder: Path, job_type: str = "train") -> None:
        self._run: Any = None
        self._was_silent: bool | None = None  # wandb's process-wide setting, to put back
        self._known_step = 0  # the last that wandb has
        mode = log.wandb
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE") or "auto"
        if _MODE_ALIASES.get(mode, mode) != "disabled":
            with self._guarded():
                self._start(functools.partial(_init, log, config, folder, job_type), _MODE_ALIASES.get(mode, mode))

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            say(f"wandb failed, and the run carries on without it: {_first_line(error)}")
            with contextlib.suppress(Exception):  # or it would try again at exit, and print a traceback
                _tear_down()

    def _start(self, init: Callable[[Any], Any], mode: str) -> None:
        import wandb

        self._was_silent = wandb.setup().settings.silent
        wandb.setup().settings.silent = True
        reason = ""
        # `wandb offline` leaves its choice in a settings file.
        if mode == "online" or (mode != "offline" and wandb.setup().settings.mode == "online"):
            try:
                if _is_logged_in():
                    self._run = init("online")
                    say(f"wandb: {self._run.url}")
                    return
                reason = " (not logged in)"
            except Exception as error:
                _tear_down()  # or the failed attempt would hold on to the run's id
                reason = f" (could not connect: {_first_line(error)})"
        self._run = init("offline")
        say(f"wandb is offline{reason}. To upload this run: wandb sync {shlex.quote(str(Path(self._run.dir).parent))}")

    def catch_up(self, lines: list[dict[str, Any]]) -> None:
        """Logs the lines that wandb lacks after a resume. It may also be ahead of the checkpoint."""
        if self._run is not None and self._run.resumed:
            with self._guarded():
                self._known_step = self._run.summary.get("step", 0)
        for line in lines:
            self.log(line)

    def log(self, metrics: dict[str, Any], picture: Path | None = None) -> None:
        if self._run is not None and metrics["step"] > self._known_step:
            with self._guarded():
                import wandb

                self._run.log(metrics | ({"samples": wandb.Image(str(picture))} if picture else {}))

    def log_report(self, tables: dict[str, list[dict[str, Any]]], pngs: dict[str, bytes]) -> None:
        if self._run is not None:
            with self._guarded():
                import wandb

                media = {name: wandb.Image(Image.open(io.BytesIO(png))) for name, png in pngs.items()}
                for name, rows in tables.items():
                    columns = list(rows[0]) if rows else []
                    media[name] = wandb.Table(columns, [list(row.values()) for row in rows], allow_mixed_types=True)
                self._run.log(media)

    def finish(self, summary: dict[str, Any]) -> None:
        if self._run is not None:
            with self._guarded():
                self._run.summary.update(strict(summary))
                self._run.finish(exit_code=int(summary["status"] in ("crashed", "interrupted")))
        if self._was_silent is not None:
            with contextlib.suppress(Exception):
                sys.modules["wandb"].setup().settings.silent = self._was_silent


def _tear_down() -> None:
    """Ends wandb's service, unless the caller has a run of their own on it."""
    if sys.modules["wandb"].run is None:
        sys.modules["wandb"].teardown()


def _first_line(error: Exception) -> str:
    return (str(error) or type(error).__name__).splitlines()[0]


def _init(
    log: LogConfig, config: dict[str, Any], folder: Path, job_type: str, mode: Literal["online", "offline"]
) -> Any:
    import wandb

    # Kept beside wandb's own files, so that a resumed run continues the same wandb run.
    id_file = folder / "wandb" / "run-id"
    if not id_file.exists():
        id_file.parent.mkdir(exist_ok=True)
        write_text(id_file, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
    run = wandb.init(
        mode=mode,
        dir=folder,
        id=id_file.read_text(),
        resume="allow" if mode == "online" else None,
        project=log.project or os.environ.get("WANDB_PROJECT") or "normzoo",
        entity=log.entity,
        group=log.group,
        name=log.name or os.environ.get("WANDB_NAME") or folder.name,
        tags=log.tags or None,
        job_type=job_type,
        config=config,
        reinit="create_new",
        settings=wandb.Settings(
            silent=True,
            console="off",
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", INIT_TIMEOUT_SECONDS)),
            finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", FINISH_TIMEOUT_SECONDS)),
        ),
    )
    # The step is a field: wandb drops a `step=` below its last one, as after a resume.
    run.define_metric("*", step_metric="step")
    # A deep model has hundreds of these. They stay available to plot, and `monitor/*` shows each probe's worst block.
    run.define_metric("blocks/*", step_metric="step", hidden=True)
    return run
