"""Worker processes, which import once, keep their data, and run one trial after another."""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from ...config.plugins import unpack_plugins
from ...config.schema import DataConfig
from ...data.dataset import Data, load_data
from ...errors import UserError
from ...runs.folder import FolderInUseError
from ...training.run import train
from .planning import Trial

_KEPT_DATA_SETS = 2
_unpack_once = functools.cache(unpack_plugins)


class Ending(NamedTuple):
    status: str  # a run's status, or "busy" if another process has the trial
    detail: Any  # the summary, or what went wrong


class Worker:
    def __init__(self, gpu: str | None, plugins: bytes) -> None:
        # Never a fork of this process: CUDA and OpenMP do not survive one. A fork server imports once for all.
        context: Any = multiprocessing.get_context("forkserver" if gpu is None and sys.platform == "linux" else "spawn")
        multiprocessing.set_forkserver_preload([__name__, "wandb"])
        self.gpu = gpu
        self.trial: Trial | None = None
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, gpu, dict(os.environ), plugins))
        with _main_module_hidden():
            self._process.start()
        theirs.close()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def start(self, trial: Trial) -> None:
        self.trial = trial
        with contextlib.suppress(OSError):  # it has died, which `ending` reports
            self.connection.send(trial)

    def ending(self) -> Ending | None:
        """Returns how its trial ended, once it has."""
        is_alive = self.is_alive
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        if is_alive:
            return None
        code = self._process.exitcode or 0
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        return Ending("crashed", f"its process {cause}" + (", as when memory runs out" if code == -9 else ""))

    def interrupt(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        if self.trial is not None:
            self._process.kill()
        self.connection.close()

    def join(self) -> None:
        self._process.join()


@contextlib.contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Hides the caller's script, or each worker would run it again, and with it the sweep."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _serve(connection: Connection, gpu: str | None, environment: dict[str, str], plugins: bytes) -> None:
    os.environ.clear()
    os.environ.update(environment)  # the fork server's may be older
    multiprocessing.set_start_method(None, force=True)  # or a loader's workers would each import afresh
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # between steps the loop has its own handler
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    for name in ("WANDB_RUN_ID", "WANDB_SWEEP_ID"):  # or all trials would be one wandb run
        os.environ.pop(name, None)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    gc.freeze()  # so that the collection after each trial skips the libraries
    loaded: dict[str, Data] = {}

    def load(config: DataConfig) -> Data:
        key = config.model_dump_json()
        if key not in loaded:
            if len(loaded) == _KEPT_DATA_SETS:
                del loaded[next(iter(loaded))]
            loaded[key] = load_data(config)
        return loaded[key]

    with contextlib.suppress(EOFError):
        while True:
            trial: Trial = connection.recv()
            with _printing_to(trial.folder.output):
                ending = _run(trial, plugins, load)
            connection.send(ending)
            gc.collect()  # a model has cycles, and would stay on the GPU beside the next


def _run(trial: Trial, plugins: bytes, load: Any) -> Ending:
    try:
        trial.plan.code.load()
        _unpack_once(plugins)
        _, summary = train(trial.plan, trial.folder.path.name, resume=True, load=load)
        return Ending(summary.status, summary)
    except FolderInUseError as error:
        return Ending("busy", str(error))
    except Exception as error:
        traceback.print_exc()
        return Ending("crashed", str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")


def _die_with_parent() -> None:
    """Ends this process with its parent. An orphan would hold on to its trial's folder."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


@contextlib.contextmanager
def _printing_to(path: Path) -> Iterator[None]:
    with path.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
