"""Worker processes, which import once, keep their data, and run one job after another."""

import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..config.plugins import unpack_plugins
from ..config.schema import DataConfig
from ..data.dataset import Data, load_data
from ..errors import UserError
from ..runs.folder import FolderInUseError
from ..training.setup import hardware
from ..training.setup.plan import Plan

MAX_TRIALS_PER_GPU = 4
_BYTES_PER_TRIAL = 6 << 30  # CUDA's own, the data kept on the device, and a small model's step
# Of a small trial's forward pass. The first bounds its weights, and the second its activations.
_SMALL_IMAGE_FLOPS, _SMALL_BATCH_FLOPS = 1e9, 2e10
_KEPT_DATA_SETS = 2
_unpack_once = functools.cache(unpack_plugins)


class Ending(NamedTuple):
    status: str  # a run's status, or "busy" if another process has the trial
    detail: Any  # the summary, or what went wrong


class Job(Protocol):
    @property
    def plan(self) -> Plan: ...

    @property
    def output(self) -> Path:
        """The file for what it prints."""

    def run(self, load: Callable[[DataConfig], Data]) -> Ending: ...


class Worker:
    """Runs jobs of one `code` only: what an import does to a process cannot all be undone."""

    def __init__(self, gpu: str | None, plugins: bytes, code: str | None) -> None:
        # Never a fork of this process: CUDA and OpenMP do not survive one. A fork server imports once for all.
        context: Any = multiprocessing.get_context("forkserver" if gpu is None and sys.platform == "linux" else "spawn")
        multiprocessing.set_forkserver_preload([f"{__package__}.study", "wandb", "sklearn.datasets"])
        self.gpu, self.code = gpu, code
        self.job: Any = None
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, gpu, dict(os.environ), plugins))
        with _main_module_hidden():
            self.process.start()
        theirs.close()

    def can_run(self, code: str | None) -> bool:
        return self.process.is_alive() and code == self.code

    def start(self, job: Job) -> None:
        self.job = job
        with contextlib.suppress(OSError):  # it has died, which `ending` reports
            self.connection.send(job)

    def ending(self) -> Ending | None:
        """Returns how its job ended, once it has."""
        is_alive = self.process.is_alive()
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        if is_alive:
            return None
        code = self.process.exitcode or 0
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        return Ending("crashed", f"its process {cause}" + (", as when memory runs out" if code == -9 else ""))

    def close(self, wait: bool = True) -> None:
        if self.job is not None:
            self.process.kill()
        self.connection.close()
        self.process.join(None if wait else 0)


def trials_at_a_time(plans: Sequence[Plan]) -> int:
    """Returns one for each core or GPU, or several for each GPU if all are too small to keep one busy."""
    gpus, cores = hardware.gpu_count(), hardware.cores_per_process()
    if not gpus:
        return max(1, cores // max(plan.config.train.threads or 1 for plan in plans))
    if not all(map(_is_small, plans)):
        return gpus
    return gpus * max(1, min(MAX_TRIALS_PER_GPU, cores // gpus, hardware.least_gpu_memory() // _BYTES_PER_TRIAL))


def _is_small(plan: Plan) -> bool:
    flops = plan.flops_per_image
    return 0 < flops <= min(_SMALL_IMAGE_FLOPS, _SMALL_BATCH_FLOPS / plan.config.train.batch_size)


def run_jobs(
    jobs: Iterable[Job | None],
    count: int,
    plugins: bytes,
    stop: threading.Event | None = None,
    on_tick: Callable[[list[Any]], None] = lambda running: None,
) -> Generator[tuple[int, Ending], None, None]:
    """Runs `count` jobs at a time, and yields each one's index as it ends. `stop` asks the running ones to end.

    It takes a job only when a worker is free. In place of one, None says that the next waits for those that run.
    """
    gpus: Sequence[str | None] = hardware.gpu_names()
    gpus, stop = gpus or [None], stop or threading.Event()
    waiting, indices = iter(jobs), itertools.count()
    workers: dict[int, Worker] = {}  # by slot
    running: dict[int, int] = {}  # the index of each slot's job
    try:
        while True:
            taken: dict[int, Job] = {}
            free = [slot for slot in range(count) if slot not in running]
            while free and not stop.is_set() and (job := next(waiting, None)) is not None:
                code = job.plan.code.fingerprint
                fitting = [slot for slot in free if slot in workers and workers[slot].can_run(code)]
                free.remove(slot := (fitting or [slot for slot in free if slot not in workers] or free)[0])
                taken[slot] = job
                if not fitting:
                    if slot in workers:
                        workers[slot].close()
                    workers[slot] = Worker(gpus[slot % len(gpus)], plugins, code)
            for slot, job in taken.items():  # now, so that new workers import side by side
                running[slot] = next(indices)
                workers[slot].start(job)
            if not running:
                return
            for slot, ending in _next_endings({slot: workers[slot] for slot in running}, stop, on_tick).items():
                workers[slot].job, has_crashed = None, ending.status == "crashed"
                yield running.pop(slot), Ending("interrupted", None) if has_crashed and stop.is_set() else ending
                if has_crashed:  # its state, a GPU's for one, may be past use
                    workers[slot].close()
    finally:
        for must_wait, worker in itertools.product((False, True), workers.values()):  # they exit side by side
            worker.close(must_wait)


def _next_endings(
    busy: dict[int, Worker], stop: threading.Event, on_tick: Callable[[list[Any]], None]
) -> dict[int, Ending]:
    while not (endings := {slot: ending for slot, worker in busy.items() if (ending := worker.ending())}):
        for worker in busy.values() if stop.is_set() else ():
            worker.process.terminate()
        on_tick([worker.job for worker in busy.values()])
        wait([worker.connection for worker in busy.values()], timeout=0.5)
    return endings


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
            job: Job = connection.recv()
            with _printing_to(job.output):
                ending = _run(job, plugins, load)
            connection.send(ending)
            gc.collect()  # a model has cycles, and would stay on the GPU beside the next


def _run(job: Job, plugins: bytes, load: Any) -> Ending:
    try:
        job.plan.code.load()
        _unpack_once(plugins, frozenset(job.plan.code.plugins))
        return job.run(load)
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
