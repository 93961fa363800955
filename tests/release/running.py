"""Run a command or a script in this process, count its training steps, and stop it after some."""

import io
import os
import runpy
import signal
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


@dataclass
class Outcome:
    out: str = ""
    error: str = ""
    steps: int = 0


def command(*words, cwd=Path(), stop_after=None):
    """Return what `discreta WORDS`, or a script, did. It must end well.

    `stop_after` steps it gets SIGTERM, as from a job scheduler.
    """
    outcome = Outcome()
    out, error = io.StringIO(), io.StringIO()

    stepping = []  # an optimizer may step another, as Muon does AdamW

    def count(optimizer, *_):
        stepping.pop()
        if not stepping and not isinstance(optimizer, torch.optim.LBFGS):  # which fits heads
            outcome.steps += 1
            if outcome.steps == stop_after:
                signal.raise_signal(signal.SIGTERM)

    cwd.mkdir(parents=True, exist_ok=True)
    before = register_optimizer_step_pre_hook(lambda optimizer, *_: stepping.append(optimizer))
    after = register_optimizer_step_post_hook(count)
    with before, after, chdir(cwd), redirect_stdout(out), redirect_stderr(error):
        status = _status([str(word) for word in words])
    outcome.out = out.getvalue()
    outcome.error = error.getvalue()
    expected = 128 + signal.SIGTERM if stop_after else 0
    assert status == expected, f"discreta {' '.join(map(str, words))}\n{outcome.error}"
    return outcome


def start(words, stop_after=None, cwd=Path()):
    """Like `command`, with the user's cache in `cwd`, so that a copy of `cwd` has it too."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cwd.resolve() / "cache")):
        return command(*words, cwd=cwd, stop_after=stop_after)


def _status(words):
    from discreta.cli import main

    try:
        if words[0].endswith(".py"):
            with mock.patch.object(sys, "argv", words):
                runpy.run_path(words[0], run_name="__main__")
        else:
            main(words)
    except SystemExit as exit_:
        return exit_.code
    except BaseException as error:
        if not hasattr(error, "signal_number"):
            raise
        return 128 + error.signal_number
    return 0
