"""The simplest way to trade bias for noise: one Wiener filter on E and B for the whole patch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from operators.core.harmonics import Harmonics
from operators.core.spaces import SkySpace
from qubicml.mapmaking.maps import Maps

BINS = 12
# Pixels below this share of the peak coverage are faded out, before their noise spreads.
FADE_SHARES = (0.025, 0.05, 0.1)


class IsotropicWiener:
    """a_ℓm of E and B × a factor for each bin of ℓ; I is left as it is.

    The factors, and how far out to fade the map, are those with the least error on the patch for
    `examples`: pairs of unbiased `Maps` and their true skies. For Gaussian skies under even noise
    the factors are C_ℓ/(C_ℓ + N_ℓ).
    """

    def __init__(self, examples: list[tuple[Maps, Any]]) -> None:
        maps = examples[0][0]
        self.harmonics = Harmonics(SkySpace(maps.nside, pixels=maps.pixels))
        place = np.linspace(0, 1, self.harmonics.lmax + 1) ** 0.5 * (BINS - 1)
        self._bins = np.maximum(1 - np.abs(place - np.arange(BINS)[:, None]), 0)
        depth = maps.solved_seen * maps.coverage_seen / maps.coverage_seen.max(-1, keepdims=True)
        fades = [np.minimum(depth / share, 1) for share in FADE_SHARES]
        fits = [self._fit(examples, fade, maps.patch[:, maps.pixels]) for fade in fades]
        best = np.argmin([error for error, _ in fits])
        self.fade, self.response = fades[best], fits[best][1]

    def _fit(
        self, examples: list[tuple[Maps, Any]], fade: NDArray, patch: NDArray
    ) -> tuple[float, NDArray]:
        units = np.einsum("ij,bl->ibjl", np.eye(2), self._bins).reshape(2 * BINS, 2, -1)
        designs, targets = [], []
        for maps, truth in examples:
            true_seen = np.reshape(truth, (len(patch), 3, -1))[..., maps.pixels]
            for sky, true, window, where in zip(maps.sky_seen, true_seen, fade, patch, strict=True):
                alm = self.harmonics.analyse((sky[1:] * window).astype(np.float32))
                parts = (alm * unit[:, self.harmonics.ell].astype(np.float32) for unit in units)
                designs.append(
                    np.array(
                        [self.harmonics.synthesise(part)[:, where].ravel() for part in parts]
                    ).T
                )
                targets.append(true[1:, where].ravel())
        design, target = np.concatenate(designs).astype(float), np.concatenate(targets)
        factors = np.linalg.lstsq(design, target, rcond=1e-4)[0]
        return np.square(design @ factors - target).mean(), factors.reshape(2, BINS) @ self._bins

    def count_parameters(self) -> int:
        return 2 * BINS + 1

    def __call__(self, sky_seen: Any) -> NDArray:
        """Filter maps on the pixels seen, (map, IQU, pixel) or (IQU, pixel)."""
        filtered = np.array(np.asarray(sky_seen), dtype=float)
        for sky, window in zip(filtered.reshape(len(self.fade), 3, -1), self.fade, strict=True):
            sky[1:] = self.harmonics.filter(sky[1:] * window, self.response)
        return filtered
