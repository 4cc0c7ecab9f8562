"""Maximising the ELBO, in steps that can be stopped and taken up again with the same result."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cache
from math import ceil, inf, isfinite
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cmbclean.networks.base import Method
from cmbclean.settings import Schedule
from cmbclean.training.muon import Muon
from qubicml.errors import InputError, reading
from qubicml.files.tensors_file import prefixed, read_tensors, under, write_tensors
from qubicml.sky.source import Source, Stream

CHECKPOINT = "cmbclean checkpoint"
WARM_UP_STEPS = 30


@dataclass
class Progress:
    """Losses are the negative ELBO for each pixel, and errors are RMS in µK on validation skies."""

    steps: int
    step: int = 0
    seconds: float = 0
    rate_factor: float = 1
    best_loss: float = inf
    epochs_since_best: int = 0
    finished: bool = False
    training_loss: float = 0
    validations: list[dict[str, float]] = field(default_factory=list)


class Trainer:
    """Loss = β KL(Q ‖ prior) − log P(cmb | maps, weights), averaged over a batch's skies.

    `identity` is whatever a checkpoint must have been made with to be taken up.
    """

    def __init__(self, method: Method, source: Source, schedule: Schedule, identity: Any) -> None:
        self.method, self.source, self.schedule, self.identity = method, source, schedule, identity
        self.device = next(method.parameters()).device
        self.epoch_steps = ceil(schedule.skies / schedule.batch)
        self.progress = Progress(schedule.epochs * self.epoch_steps)
        self.best: dict[str, Tensor] = {}
        self._kept = cache(self._sky)

        named, rate = dict(method.named_parameters()), schedule.learning_rate
        matrices = [
            named.pop(name)
            for name, x in list(named.items())
            if schedule.optimiser == "muon"
            and name.startswith(("unet.", "blocks."))
            and x.ndim == 2
        ]
        self.optimisers: list[torch.optim.Optimizer] = [
            torch.optim.Adam(named.values(), rate, fused=True)
        ]
        if matrices:
            self.optimisers.append(Muon(matrices, rate))

    def _sky(self, number: int, stream: Stream) -> list[Tensor]:
        maps, cmb = (
            torch.from_numpy(x).to(self.device) for x in self.source.draw([number], stream)
        )
        with torch.no_grad():
            return [self.method.prepare(maps), cmb]

    def _batch(self, numbers: Any, stream: Stream) -> list[Tensor]:
        draw = self._sky if stream == "training" and self.schedule.fresh else self._kept
        skies = [draw(int(number), stream) for number in numbers]
        return [torch.cat(part) for part in zip(*skies, strict=True)]

    def _loss(self, batch: list[Tensor], seed: int) -> tuple[Tensor, Tensor]:
        """The loss, and the mean squared error."""
        prepared, cmb = batch
        state = np.random.SeedSequence([self.schedule.seed, seed]).generate_state(1)
        generator = torch.Generator().manual_seed(int(state[0]))
        prediction = self.method.decode(self.method.encode(prepared), generator)
        penalty = self.schedule.beta * self.method.divergence() / cmb[0].numel()
        return self.method.loss(prediction, cmb) + penalty, (prediction.mean - cmb).square().mean()

    def _step(self) -> None:
        schedule, progress = self.schedule, self.progress
        epoch, place = divmod(progress.step, self.epoch_steps)
        order = np.random.default_rng([schedule.seed, epoch]).permutation(schedule.skies)
        numbers = order[place * schedule.batch :][: schedule.batch]
        batch = self._batch(numbers + schedule.fresh * epoch * schedule.skies, "training")
        if schedule.decay == "linear":
            rising = min(1, (progress.step + 1) / WARM_UP_STEPS)
            progress.rate_factor = rising * (1 - progress.step / progress.steps)

        self.method.train().zero_grad()
        loss, _ = self._loss(batch, seed=progress.step + 1)
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self.method.parameters(), 1).isfinite():
            raise ArithmeticError(f"training diverged at step {progress.step}: lower learning_rate")
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = schedule.learning_rate * progress.rate_factor
            optimiser.step()
        progress.training_loss += (loss.item() - progress.training_loss) / (place + 1)
        progress.step += 1

    @torch.no_grad()
    def _validate(self) -> None:
        """Keep the best weights, and apply the schedule's rules for a plateau and for stopping."""
        schedule, progress = self.schedule, self.progress
        self.method.eval()
        batches = torch.arange(schedule.validation_skies).split(schedule.batch)
        scores = [self._loss(self._batch(numbers, "validation"), seed=0) for numbers in batches]
        loss, square = map(float, np.average(torch.tensor(scores), 0, list(map(len, batches))))
        row = dict(
            step=progress.step, training=progress.training_loss, loss=loss, error=square**0.5
        )
        progress.validations.append(row)
        progress.epochs_since_best += 1
        if loss < progress.best_loss:
            progress.best_loss, progress.epochs_since_best = loss, 0
            self.best = {name: x.clone() for name, x in self.method.state_dict().items()}
        stalled = progress.epochs_since_best
        if schedule.decay == "plateau" and stalled and stalled % schedule.plateau_epochs == 0:
            progress.rate_factor *= schedule.plateau_factor
            progress.finished = (
                schedule.learning_rate * progress.rate_factor <= schedule.least_learning_rate
            )
        progress.finished |= stalled >= schedule.patience or progress.step == progress.steps

    def save(self, path: str | PathLike) -> None:
        tensors = prefixed("method", self.method.state_dict()) | prefixed("best", self.best)
        for number, optimiser in enumerate(self.optimisers):
            for place, state in optimiser.state_dict()["state"].items():
                tensors |= prefixed(f"optimiser{number}.{place}", state)
        about = {"identity": self.identity, "progress": asdict(self.progress)}
        write_tensors(path, CHECKPOINT, tensors, about, overwrite=True)

    def resume(self, path: str | PathLike) -> None:
        with reading(path, "a checkpoint"):
            tensors, about = read_tensors(path, CHECKPOINT)
            if about["identity"] != self.identity:
                raise InputError("is a checkpoint for other settings: remove it, or name another")
            self.method.load_state_dict(under("method", tensors))
            self.best, self.progress = under("best", tensors), Progress(**about["progress"])
            for number, optimiser in enumerate(self.optimisers):
                saved = optimiser.state_dict()
                for place in saved["param_groups"][0]["params"]:
                    saved["state"][place] = under(f"optimiser{number}.{place}", tensors)
                optimiser.load_state_dict(saved)

    def run(
        self,
        minutes: float = inf,
        checkpoint: str | PathLike | None = None,
        callback: Callable[[Progress], None] | None = None,
    ) -> Progress:
        """Train until the schedule ends or `minutes` pass, and leave the best weights in place."""
        progress, started, earlier = self.progress, time.monotonic(), self.progress.seconds
        out_of_time = False
        while not (progress.finished or out_of_time):
            self._step()
            if epoch_ended := progress.step % self.epoch_steps == 0:
                self._validate()
            progress.seconds = earlier + time.monotonic() - started
            out_of_time = progress.seconds - earlier > 60 * minutes
            if checkpoint and (epoch_ended or out_of_time):
                self.save(checkpoint)
            if callback:
                callback(progress)
        if progress.step % self.epoch_steps:
            self._validate()
        if not isfinite(progress.best_loss):
            raise ArithmeticError("training gave no finite loss: lower learning_rate")
        self.method.load_state_dict(self.best)
        self.method.eval()
        return progress
