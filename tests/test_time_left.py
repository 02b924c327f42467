"""What a sweep says of the time that it has left, by a clock that the test sets."""

from types import SimpleNamespace

from normzoo.experiments.sweeps import runner
from normzoo.runs.folder import RunFolder
from normzoo.terminal import StatusLine


def test_starting_and_compiling_do_not_count_towards_the_time_left(tmp_path, monkeypatch):
    trial, shown = SimpleNamespace(folder=RunFolder(tmp_path), steps=100), []
    monkeypatch.setattr(StatusLine, "show", lambda self, done, text: shown.append(text))
    progress = runner._Progress(runner.FixedQueue([trial]))  # a second trial waits
    progress.start(trial)
    # It takes 20 s to start and 600 s to compile, and then a second for each update.
    for now, step in ((0, 0), (20, 1), (300, 1), (629, 10), (639, 20), (649, 30)):
        trial.folder.metrics.write_text(f'{{"step": {step}}}\n')
        monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda now=now: now))
        progress.show([trial])
    assert shown == ["0/2 trials done, 1 running, 3m 00s left", "0/2 trials done, 1 running, 2m 50s left"]
