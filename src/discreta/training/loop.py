"""The training loop."""

import math
import signal
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from discreta.callbacks import Callback
from discreta.console import note, progress, warn
from discreta.devices import autocast, autocast_dtype
from discreta.errors import DiscretaError, StoppedError
from discreta.randomness import Stream, borrowed_generators, seed_globals
from discreta.training.checkpoints import Checkpoint, Checkpoints
from discreta.training.config import RunConfig
from discreta.training.disk import check_room
from discreta.training.ema import Average
from discreta.training.loading import StepParts, default_workers, load_each
from discreta.training.logs import Log
from discreta.training.optimizers import (
    WarmupCosine,
    build_optimizer,
    load_optimizer_state,
    optimizer_state,
)
from discreta.training.placement import place
from discreta.training.shards import fill, is_sharded, local
from discreta.training.task import Batch, Row, Task
from discreta.training.world import World


@dataclass
class Progress:
    """What a checkpoint records beside its tensors."""

    step: int = 0
    best_step: int | None = None
    best_value: float | None = None
    losses: list[float] = field(default_factory=list)
    """The mean loss over ranks of each step since the last row of the log."""
    scaler: dict[str, Any] = field(default_factory=dict)
    unevaluated: Row | None = None
    """The step's row, if an evaluation follows. It may fail, so the checkpoint comes first."""


class Trainer:
    def __init__(
        self,
        task: Task,
        config: RunConfig,
        world: World,
        run: Path,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.task = task
        self.config = config
        self.world = world
        self.run = run
        self.callbacks = callbacks
        assert not config.train.minutes, "budget.fitted_to_budget turns minutes into steps"
        per_epoch = task.batches.order.steps_per_epoch
        self.steps = config.train.steps or math.ceil((config.train.epochs or 1) * per_epoch)
        self.learning_rate = WarmupCosine.of(config.optimizer, self.steps, per_epoch)
        self.dtype = autocast_dtype(world.device, config.train.precision)
        self.model = task.model
        self.placement = place(self.model, world, config.train.shard)
        self.average = Average(self.model, self.placement.twin, config.train.ema_decay)
        self.optimizer = build_optimizer(self.model, config.optimizer, self.dtype)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=self.dtype == torch.float16)
        usual = default_workers(task.batches.reads_files, world.device)
        self.workers = usual if config.train.workers is None else config.train.workers
        self.checkpoints = Checkpoints(run)
        self.progress = Progress()
        self.history: list[Row] = []
        self._log: Log | None = None
        self._unread: list[Tensor] = []  # losses; reading one would wait for the GPU

    def fit(self) -> None:
        """Train from the newest checkpoint to the last step, then export to `model/`."""
        self._resume()
        try:
            self.history = self.world.on_first(self._open_log)
            if self.progress.unevaluated:
                self._evaluate()
            self._heed_callbacks()
            if self.progress.step < self.steps:
                self._train()
        finally:
            if self._log:
                self._log.close()
        self.world.on_first(self._export)

    def _train(self) -> None:
        train, world, start = self.config.train, self.world, self.progress.step
        world.on_first(lambda: check_room(self.run, self.model, train, bool(self.task.best_by)))
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        note(
            f"training {parameters:,} parameters for {self.steps:,} steps on {world.size} x "
            f"{world.device.type} in {str(self.dtype).removeprefix('torch.')}, in {self.run}"
        )
        with (
            _deferred_signals() as signals,
            progress(None, "training", total=self.steps, initial=start, delay=0) as bar,
            closing(self.take_steps()) as steps,
        ):
            for step in steps:
                if evaluating := step == self.steps or step % train.eval_every == 0:
                    self.progress.unevaluated = self._row()
                    self._save()
                    self._evaluate()
                elif step % train.log_every == 0:
                    self._write(self._row())
                if self.history:
                    bar.set_postfix_str(f"loss {self.history[-1]['loss']:.4g}", refresh=False)
                stop = world.largest(max(signals, default=0))
                if not evaluating and (stop or step % train.checkpoint_every == 0):
                    self._save()
                if stop:
                    message = f"stopped and saved at step {step}; the same command resumes"
                    raise StoppedError(message, stop)
                bar.update()
                if evaluating or step % train.log_every == 0:
                    self._heed_callbacks()
                if step == self.steps:
                    break

    def _heed_callbacks(self) -> None:
        """If one asks to stop, end at the first step that is evaluated: this one, or the next."""
        if self.callbacks and self.world.largest(bool(self._log and self._log.should_stop)):
            step = self.progress.step
            row = self.history[-1] if self.history else {}
            is_evaluated = row.get("step") == step and any(key.startswith("val_") for key in row)
            self.steps = min(self.steps, step if is_evaluated else step + 1)
            note(f"a callback ends the run at step {self.steps:,}")

    def take_steps(self) -> Generator[int, None, None]:
        """Optimize up to the last step, and yield the count after each. Nothing is written."""
        train, world, is_cuda = self.config.train, self.world, self.world.device.type == "cuda"
        parallel = self.placement.parallel
        forward: Any = torch.compile(parallel) if train.compile else parallel
        parts = StepParts(
            self.task.batches, self.config.seed, world.rank, world.size, train.accumulation
        )
        loader = load_each(parts, range(self.progress.step, self.steps), self.workers, is_cuda)
        self.model.train()
        with ExitStack() as stack:
            stack.enter_context(borrowed_generators())
            if is_cuda:
                stack.enter_context(torch.random.fork_rng([world.device]))
            for loaded in stack.enter_context(closing(loader)):
                self._optimize(forward, loaded)
                yield self.progress.step

    def _optimize(self, forward: Any, loaded: list[tuple[float, Batch]]) -> None:
        step, device = self.progress.step, self.world.device
        seed_globals(self.config.seed, Stream.DROPOUT, step, self.world.rank)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(torch.initial_seed())
        self.task.before_step(step)
        losses = []
        with self.task.around_passes():
            for index, (share, batch) in enumerate(loaded, 1):
                batch = {key: value.to(device, non_blocking=True) for key, value in batch.items()}
                with self.placement.one_pass(is_last=index == len(loaded)):
                    with autocast(device, self.dtype):
                        # Gradients are averaged over ranks, whose shares already sum to one.
                        loss = self.task.loss(forward, batch) * (share * self.world.size)
                    self.scaler.scale(loss).backward()
                losses.append(loss.detach())
        if self.config.optimizer.clip_norm:
            self.scaler.unscale_(self.optimizer)
            trained = [p for group in self.optimizer.param_groups for p in group["params"]]
            torch.nn.utils.clip_grad_norm_(trained, self.config.optimizer.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate(step)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.average.update(step)
        self._unread.append(torch.stack(losses).sum())
        self.progress.step += 1

    def _read_losses(self) -> None:
        if self._unread:
            by_rank = self.world.gather(torch.stack(self._unread).tolist())
            self.progress.losses += [sum(each) / len(each) for each in zip(*by_rank, strict=True)]
            self._unread.clear()
        first = self.progress.step - len(self.progress.losses) + 1
        for step, loss in enumerate(self.progress.losses, first):
            if not math.isfinite(loss):
                raise self._diverged(f"the loss is {loss} at step {step}")

    def _diverged(self, finding: str) -> DiscretaError:
        return DiscretaError(
            f"{finding}, which is not finite, so training stopped. The checkpoints from before "
            "are kept; a lower optimizer.lr, or train.precision=fp32, may help"
        )

    def _check_weights(self) -> None:
        tensors = map(local, self.model.state_dict().values())
        weights = [t for t in tensors if t.is_floating_point() and t.numel()]
        finite = bool(torch.nn.utils.get_total_norm(weights, math.inf).isfinite())
        if self.world.largest(int(not finite)):
            raise self._diverged(f"a weight is inf or nan at step {self.progress.step}")

    def _row(self) -> Row:
        self._read_losses()
        step, losses = self.progress.step, self.progress.losses
        row = {"step": step, "loss": sum(losses) / len(losses), "lr": self.learning_rate(step - 1)}
        losses.clear()
        with torch.no_grad():
            return row | self.task.inspect(self.history)

    def _write(self, row: Row) -> None:
        self.history.append(row)
        self.world.on_first(lambda: self._log.append(row) if self._log else None)

    def _evaluate(self) -> None:
        """Complete the checkpoint's row, unless the log has it already, and follow the best."""
        progress, step = self.progress, self.progress.step
        if not self.history or self.history[-1]["step"] != step:
            self._write({**(progress.unevaluated or {}), **self._metrics()})
        progress.unevaluated = None
        if self.task.best_by:
            value = self.history[-1][self.task.best_by]
            if progress.best_value is None or value >= progress.best_value:
                progress.best_step, progress.best_value = step, value

    @torch.no_grad()
    def _metrics(self) -> Row:
        step = self.progress.step
        metrics = self.task.evaluate(self._saved_average(step), step, self.history)
        self.model.train()
        shown = (f"{key} {value:.4g}" for key, value in metrics.items() if isinstance(value, float))
        note(f"step {step:,}: {', '.join(shown)}")
        return metrics

    def _saved_average(self, step: int) -> nn.Module:
        """The checkpoint has the weights whole, and with the first rank's batch statistics."""
        is_newest = step == self.progress.step  # which was written or verified a moment ago
        saved = Checkpoint.read(self.checkpoints.path(step), verify=not is_newest)
        # An average from before a resume without one must not replace the weights in training.
        weights = saved.parts["model"] if is_newest and not self.average.decay else saved.weights
        return self.placement.usable(self.average.model, weights).eval()

    def _save(self) -> None:
        self._read_losses()
        self._check_weights()
        self.progress.scaler = self.scaler.state_dict()
        parts = {
            "model": self.model.state_dict(),
            "average": self.average.model.state_dict() if self.average.decay else {},
            "optimizer": optimizer_state(self.optimizer, self.model),
            "task": self.task.state_dict(),
        }
        keep = self.config.train.keep_checkpoints
        self.checkpoints.save(Checkpoint(parts, asdict(self.progress)), keep, self.world)

    def _resume(self) -> None:
        checkpoint = self.checkpoints.newest_good()
        step = checkpoint.step if checkpoint else 0
        if len(set(found := self.world.gather(step))) > 1:
            raise DiscretaError(
                f"{self.run}: the ranks find checkpoints of different steps, {found}; "
                "put output_dir on a file system that every node sees"
            )
        if checkpoint is None:
            return
        self.world.on_first(lambda: self.checkpoints.set_aside_after(step))
        _load(self.average.model, checkpoint.weights)
        _load(self.model, checkpoint.parts["model"])
        load_optimizer_state(self.optimizer, self.model, checkpoint.parts.get("optimizer", {}))
        self.task.load_state_dict(checkpoint.parts.get("task", {}))
        self.progress = Progress(**checkpoint.progress)
        if self.progress.scaler:
            self.scaler.load_state_dict(self.progress.scaler)
        rate = f", with lr {self.learning_rate(step):.3g}" if step < self.steps else ""
        note(f"resuming {self.run} at step {step:,} of {self.steps:,}{rate}")

    def _open_log(self) -> list[Row]:
        self._log = Log(self.run, self.progress.step, self.config, self.callbacks)
        return self._log.rows

    @torch.no_grad()
    def _export(self) -> None:
        step, best = self.progress.step, self.progress.best_step
        model = self._saved_average(step)
        if self.task.export_best and best is not None and best != step:
            try:
                model = self._saved_average(best)
                step = best
            except DiscretaError as error:
                warn(f"{error}; exporting the last weights in place of these, the best")
        self.task.export(model, self.run / "model", step)


def _load(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    shards = {key: tensor for key, tensor in model.state_dict().items() if is_sharded(tensor)}
    fill(shards, weights)
    model.load_state_dict({**weights, **shards})


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, for the loop to act on between steps."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
