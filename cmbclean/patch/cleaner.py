"""Cleaning the maps of one observation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cmbclean.cleaner import Cleaner, torch_device
from cmbclean.patch.baselines import PatchBaseline
from cmbclean.patch.network import PatchUNet
from cmbclean.patch.settings import PatchSettings
from cmbclean.posterior import Posterior, summarise
from cmbclean.training.trainer import Progress
from qubicml.errors import InputError, reading
from qubicml.files.maps_reader import read_maps
from qubicml.files.sky_file import read_sky
from qubicml.files.tensors_file import under
from qubicml.sky.source import Skies
from qubicml.spectra.patch import Patch
from qubicml.spectra.simulations import PatchSource
from qubicml.units import missing, nan_where_masked

CONTRAST_MARGIN = 2  # beyond the greatest in training


class PatchCleaner(Cleaner):
    """Takes (band, IQU, pixel) in µK_CMB on `patch.pixels`, and gives the CMB as (IQU, pixel)."""

    kind = "patch"
    greatest_contrast: Tensor

    def __init__(self, patch: Patch, settings: PatchSettings | None = None) -> None:
        chosen = settings or PatchSettings()
        method = PatchUNet if chosen.model.method == "unet" else PatchBaseline
        super().__init__(lambda: method(patch, chosen.model), chosen.training)
        self.patch, self.settings = patch, chosen
        self.nside, self.pixels, self.fwhm_deg = patch.nside, patch.pixels, patch.fwhm_deg
        self.stored_patch = nn.Module()
        for name, x in replace(patch, systematics=patch.systematics[:0]).tensors().items():
            self.stored_patch.register_buffer(name, x)
        self.register_buffer("greatest_contrast", torch.full((3,), inf).nan_to_num())

    def describe(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json")

    @classmethod
    def from_description(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        patch = Patch.from_tensors(under("stored_patch", tensors))
        return cls(patch, PatchSettings.model_validate(description))

    def _contrast(self, maps: NDArray) -> NDArray:
        """The RMS difference between the bands in each of I, Q and U: foregrounds and noise."""
        return np.sqrt(maps[..., self.patch.deep].var(-3).mean(-1))

    def calibrate(self, skies: Skies, cleaned: NDArray) -> None:
        self.greatest_contrast.copy_(torch.as_tensor(self._contrast(skies.maps).max(0)))

    def read(
        self, paths: Sequence[Path], fwhm_deg: Any = None, unit: Any = None, mask: Any = None
    ) -> NDArray:
        """The instrument's MAPS.fits, then each external map. The model knows their beams."""
        if mask:
            raise InputError("a patch's model has its own pixels, and takes no mask")
        frequencies = self.patch.band_frequencies[self.patch.own_bands :]
        units = np.resize(unit, len(paths)) if unit else [None] * len(paths)
        # A wrong number of maps is for `select` to name.
        each = zip(paths[1:], units, [*frequencies, *[None] * len(paths)], strict=False)
        external = [read_sky(path, self.nside, given, nu) for path, given, nu in each]
        maps = read_maps(paths[0])
        with reading(paths[0], "maps"):
            return self.patch.select(maps, external)

    def clean(
        self,
        maps: Any,
        draws: int = 1000,
        seed: Any = 0,
        callback: Callable[[], None] | None = None,
    ) -> Posterior:
        """`maps` may be `Maps` or `read_maps`; `patch.select` joins external maps to those."""
        maps = self.patch.select(maps) if hasattr(maps, "sky") else nan_where_masked(maps)
        if maps.shape != self.patch.sigma.shape or missing(maps).any():
            raise InputError(f"the model takes finite maps of shape {self.patch.sigma.shape}")
        visit = (lambda _: callback()) if callback else None
        posterior = summarise(self.predictions(maps, draws, seed), visit=visit)
        ratios = self._contrast(maps) / self.greatest_contrast.cpu().numpy()
        posterior.doubts = [
            f"the bands differ in {stokes} by {ratio:.3g} times the most seen in training: "
            "check the units, or train on brighter foregrounds"
            for stokes, ratio in zip("IQU", ratios, strict=True)
            if ratio > CONTRAST_MARGIN
        ]
        return posterior


def train_on_patch(
    source: PatchSource,
    settings: PatchSettings | None = None,
    minutes: float = inf,
    checkpoint: str | PathLike | None = None,
    device: str = "cpu",
    callback: Callable[[Progress], None] | None = None,
) -> PatchCleaner:
    """A cleaner trained on the skies of `source`: see `Cleaner.fit`."""
    cleaner = PatchCleaner(source.patch, settings).to(torch_device(device))
    return cleaner.fit(source, minutes, checkpoint, callback)
