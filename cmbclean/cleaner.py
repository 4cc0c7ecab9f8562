"""A method with everything that makes its answers usable: its checks and its calibration."""

from collections.abc import Callable, Iterator, Sequence
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cmbclean.networks.base import Method, Prediction
from cmbclean.posterior import Posterior, coverage_scale, predictions, summarise
from cmbclean.settings import Schedule
from cmbclean.training.trainer import Progress, Trainer
from qubicml.errors import InputError
from qubicml.memory import require_memory
from qubicml.sky.source import Skies, Source

CALIBRATION_DRAWS = 8
START_COPIES = 10  # of each sky's maps, while the linear solution is fitted


def torch_device(name: str) -> torch.device:
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f"the device {name!r} needs a GPU and a CUDA build of torch")
    try:
        return torch.device(name)
    except RuntimeError:
        raise InputError(f"the device is cpu or cuda, not {name!r}") from None


class Cleaner(nn.Module):
    """Maps at several frequencies → the posterior of the CMB in them."""

    kind: ClassVar[str]
    sigma_scale: Tensor
    #: Where its output lies, as RING numbers, and that output's beam.
    nside: int
    pixels: NDArray
    fwhm_deg: float

    def __init__(self, build: Callable[[], Method], schedule: Schedule) -> None:
        super().__init__()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(schedule.seed)
            self.method = build()
        self.schedule = schedule
        self.progress: Progress | None = None
        self.register_buffer("sigma_scale", torch.ones(()))

    def describe(self) -> dict[str, Any]:
        """What `from_description` needs beside the tensors, as JSON."""
        raise NotImplementedError

    @classmethod
    def from_description(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """An untrained cleaner of the same shape."""
        raise NotImplementedError

    def read(
        self, paths: Sequence[Path], fwhm_deg: Any = None, unit: Any = None, mask: Any = None
    ) -> NDArray:
        """FITS files as the maps that `clean` takes."""
        raise NotImplementedError

    def clean(
        self,
        maps: Any,
        draws: int = 1000,
        seed: Any = 0,
        callback: Callable[[], None] | None = None,
    ) -> Posterior:
        """The posterior of one sky. `callback` is called after each draw."""
        raise NotImplementedError

    def predictions(self, maps: NDArray, draws: int, seed: Any = 0) -> Iterator[Prediction]:
        """A Normal for each draw of the weights. A method with fixed weights gives one."""
        draws = draws if self.method.random_layers else min(draws, 1)
        return predictions(self.method, maps, draws, seed, float(self.sigma_scale))

    def moments(self, skies: NDArray, draws: int = CALIBRATION_DRAWS) -> list[Posterior]:
        """The mean and the variances alone, for each of many simulated skies."""
        return [
            summarise(self.predictions(maps, draws, seed), densities=False)
            for seed, maps in enumerate(skies)
        ]

    def calibrate(self, skies: Skies, cleaned: NDArray) -> None:
        """Learn what else this kind needs from skies that training did not see."""

    def fit(
        self,
        source: Source,
        minutes: float = inf,
        checkpoint: str | PathLike | None = None,
        callback: Callable[[Progress], None] | None = None,
    ) -> Self:
        """Train for at most `minutes`, from `checkpoint` if it exists, and then calibrate."""
        schedule = self.schedule
        held = max(START_COPIES * schedule.start_skies, 3 * schedule.calibration_skies)
        held += schedule.validation_skies + schedule.skies * (not schedule.fresh)
        require_memory(
            held * source.draw(1, "training").maps.nbytes,
            "lower nside, or the training's start_skies, calibration_skies and skies",
        )
        trainer = None
        if self.method.random_layers:
            trainer = Trainer(self.method, source, self.schedule, self.describe())
        if trainer and checkpoint and Path(checkpoint).exists():
            trainer.resume(checkpoint)
        else:
            device = self.sigma_scale.device
            first = source.draw(self.schedule.start_skies, "training")
            with torch.no_grad():
                self.method.cpu().start(*map(torch.from_numpy, first))
            self.to(device)
        if trainer:
            self.progress = trainer.run(minutes, checkpoint, callback)

        skies = source.draw(self.schedule.calibration_skies, "calibration")
        self.sigma_scale.fill_(1)
        means, sigmas = np.stack([(x.mean, x.sigma) for x in self.moments(skies.maps)], 1)
        self.sigma_scale.fill_(coverage_scale((means - skies.cmb) / sigmas))
        self.calibrate(skies, means)
        return self
