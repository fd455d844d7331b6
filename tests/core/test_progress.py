import itertools
from types import SimpleNamespace

import pytest

from workbench.core import progress


def test_a_loop_gets_every_item_once_and_a_bar_only_when_slow(monkeypatch):
    bars = []
    monkeypatch.setattr(progress, "Bar", lambda rest, **options: bars.append(options) or rest)
    monkeypatch.setattr(
        progress, "time", SimpleNamespace(monotonic=itertools.count(0, 0.3).__next__)
    )
    assert list(progress.progress(range(3), "quick")) == [0, 1, 2] and not bars
    assert list(progress.progress(range(9), "slow")) == list(range(9))
    assert [(bar["initial"], bar["total"]) for bar in bars] == [(4, 9)]


def test_a_watcher_takes_the_screens_place_and_may_end_the_work(monkeypatch, capsys):
    lines, done = [], []

    def step():
        if len(done) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    watcher = SimpleNamespace(show=lines.append, step=step)
    with pytest.raises(KeyboardInterrupt), progress.watched(watcher):
        done.extend(progress.progress(range(9), "slow"))
    assert done == [0, 1, 2] and "1/9" in lines[0] and lines[-1] == ""
    assert capsys.readouterr() == ("", "")
