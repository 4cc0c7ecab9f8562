"""The Gaussian shape of a peak, applied to the sky before the projection."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from operators.core.base import LinearKernel, Operator, constant
from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace, SpaceError
from operators.core.windows import beam_window


class PeakGaussian(Operator):
    """G: a_ℓm × exp(−(ℓ(ℓ + 1) − s²) σ²/2), with spin s and σ = FWHM/√(8 ln 2).

    `fwhm` is in radians: one value, or one for each band. Zero leaves a sky exactly as it is.
    """

    symbol = "G"
    input_space: SkySpace
    fwhm: Tensor

    def __init__(self, space: SkySpace, fwhm: Any) -> None:
        if space.pixels is not None:
            raise SpaceError(f"smoothing needs the whole sky, not {space}")
        super().__init__(space)
        self.register_buffer("fwhm", constant(fwhm).expand(space.bands or 1).clone())

    @cached_property
    def harmonics(self) -> Harmonics:
        return Harmonics(self.input_space)

    def forward(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._smooth, self._smooth_transposed)

    def adjoint(self, values: Tensor) -> Tensor:
        return LinearKernel.apply(values, self._smooth_transposed, self._smooth)

    def _smooth(self, values: Tensor, transposed: bool = False) -> Tensor:
        spins = np.array([[0], [2], [2]])[: values.shape[-2]]
        skies = values.reshape(-1, *values.shape[-2:]).numpy(force=True)
        out = np.empty_like(skies)
        for number, sky in enumerate(skies):
            fwhm = float(self.fwhm[number % len(self.fwhm)])
            window = beam_window(np.degrees(fwhm), self.harmonics.lmax, spins)
            if not fwhm:
                out[number] = sky
            elif transposed:
                out[number] = self.harmonics.refine(self.harmonics.filter(sky, window))
            else:
                out[number] = self.harmonics.filter(self.harmonics.refine(sky), window)
        return torch.from_numpy(out).reshape(values.shape).to(values.device)

    def _smooth_transposed(self, values: Tensor) -> Tensor:
        return self._smooth(values, transposed=True)
