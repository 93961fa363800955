"""Run a command in this process, count its optimizer steps, and stop it after some."""

import io
import signal
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from discreta.cli import main


@dataclass
class Outcome:
    status: int = 0
    out: str = ""
    error: str = ""
    steps: int = 0


def attempt(*words, cwd=Path(), stop_after=None):
    """Return what a command did. `stop_after` steps it gets SIGTERM, as from a job scheduler."""
    outcome, out, error = Outcome(), io.StringIO(), io.StringIO()

    def count(*_):
        outcome.steps += 1
        if outcome.steps == stop_after:
            signal.raise_signal(signal.SIGTERM)

    cwd.mkdir(parents=True, exist_ok=True)
    hook = register_optimizer_step_post_hook(count)
    with hook, chdir(cwd), redirect_stdout(out), redirect_stderr(error):
        try:
            main([str(word) for word in words])
        except SystemExit as exit_:
            outcome.status = exit_.code
    outcome.out, outcome.error = out.getvalue(), error.getvalue()
    return outcome


def command(*words, cwd=Path(), stop_after=None):
    """Like `attempt`, for a command that must end well."""
    outcome = attempt(*words, cwd=cwd, stop_after=stop_after)
    expected = 128 + signal.SIGTERM if stop_after else 0
    assert outcome.status == expected, f"discreta {' '.join(map(str, words))}\n{outcome.error}"
    return outcome
