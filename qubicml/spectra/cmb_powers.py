"""The CMB's six spectra, and r from one cleaned map for comparison."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qubicml.sky.cmb import cmb_spectra, tensor_spectra
from qubicml.spectra.band_weights import constrained_weights, dust_spectrum
from qubicml.spectra.bandpowers import SPECTRA, Bandpowers
from qubicml.spectra.estimator import POLARISED, FieldPowers
from qubicml.spectra.likelihood import TensorRatio
from qubicml.spectra.patch import Patch

SIX_SPECTRA = ("TT", "EE", "BB", "TE", "TB", "EB")


class Spectrum(NamedTuple):
    """D_ℓ in µK², free of foregrounds, noise bias and beams. Its mean is `windows` @ C_ℓ."""

    ell: NDArray
    value: NDArray
    covariance: NDArray  # with cosmic variance
    windows: NDArray  # (bin, ℓ)

    @property
    def sigma(self) -> NDArray:
        return np.sqrt(self.covariance.diagonal())

    def theory(self, name: str) -> tuple[NDArray, NDArray]:
        """For the spectrum of this name: the band powers for r = 0, and what r = 1 adds."""
        lmax, row = self.windows.shape[1] - 1, np.array(SPECTRA) == name
        lensed, tensor = (self.windows @ (row @ f(lmax)) for f in (cmb_spectra, tensor_spectra))
        return lensed, tensor


def _among(matrix: NDArray, spectrum: str) -> NDArray:
    """A matrix between the fields, as the pairs of a spectrum."""
    upper = np.triu_indices(len(matrix))
    return matrix.ravel() if spectrum == "EB" else matrix[upper]


def _combined(powers: FieldPowers, spectrum: str, weights: NDArray) -> Spectrum:
    """For `weights` (bin, bin × pair) on the band powers. The CMB is the first pair."""
    values, covariance, windows = powers.only(spectrum)
    return Spectrum(
        powers.ell,
        weights @ values.ravel(),
        weights @ covariance.reshape(values.size, -1) @ weights.T,
        weights @ windows[..., 0].reshape(values.size, -1),
    )


def bb_between(powers: FieldPowers, left: NDArray, right: NDArray) -> Spectrum:
    """BB between two sums of the fields, whose weights are (field,) or (bin, field)."""
    first, second = np.triu_indices(left.shape[-1])
    pairs = left[..., first] * right[..., second] + left[..., second] * right[..., first]
    by_bin = np.eye(len(powers.ell))[..., None] * pairs / (1 + (first == second))
    return _combined(powers, "BB", by_bin.reshape(len(by_bin), -1))


def polarised_spectra(powers: FieldPowers, values: Mapping[str, float]) -> dict[str, Spectrum]:
    """EE, BB and EB: in each bin the CMB's power beside a free power of dust.

    The dust's index and the synchrotron are taken from the fitted `values`.
    """
    fields, count = powers.fields, powers.fields.mixing.shape[1]
    laws = [fields.law("cmb"), fields.law("dust", values["dust_index"])][:count]
    synchrotron = powers.expected(values) - powers.expected({**values, "synchrotron_amplitude": 0})
    powers, spectra = replace(powers, values=powers.values - synchrotron), {}
    for name in POLARISED:
        measured, covariance, _ = powers.only(name)
        design = np.kron(
            np.eye(len(measured)), np.array([_among(np.outer(x, x), name) for x in laws]).T
        )
        weights = constrained_weights(covariance.reshape(measured.size, -1), design)[:: len(laws)]
        spectra[name] = _combined(powers, name, weights)
    return spectra


def temperature_spectra(patch: Patch, maps: NDArray, edges: NDArray) -> dict[str, Spectrum]:
    """TT, TE and TB by MASTER, of the sum of the maps (band, IQU, pixel) that holds no dust.

    T is far above the noise, so little is lost by that. The covariance counts each bin's modes.
    """
    own, harmonics = patch.own_bands, patch.harmonics
    laws = np.c_[np.ones(own), dust_spectrum(patch)[:own]][:, :own]
    noise = patch.noise_power(patch.weights)[0, 0, :own, :own]
    weights = constrained_weights(noise, laws)[0]
    edges = edges[edges <= 2 * patch.nside + 1]
    beam, used = weights @ patch.beams[:own, 0], slice(1, -1)
    bandpowers = Bandpowers(harmonics, patch.weights, np.r_[2, edges, harmonics.lmax + 1], beam)
    alm = bandpowers.analyse(np.tensordot(weights, maps, 1)[None])
    (tt, ee, bb, te), (*_, tb) = (
        bandpowers.between(x, x)[:, used, 0, 0] for x in (alm, alm[:, [0, 2, 1]])
    )
    windows = np.einsum("sbsl->sbl", bandpowers.windows.reshape(4, len(edges) + 1, 4, -1))[:, used]
    squares = patch.weights**2
    modes = np.diff(edges**2) * squares.sum() ** 2 / (squares @ squares) / (12 * patch.nside**2)
    lensed_tt, lensed_ee, _, lensed_te = np.einsum(
        "sbl,sl->sb", windows, cmb_spectra(harmonics.lmax)
    )
    white = weights @ noise @ weights * windows[0] @ beam**-2
    total = lensed_tt + white
    found = {
        "TT": (tt - white, 2 * total**2, windows[0]),
        "TE": (te, total * np.maximum(ee, lensed_ee) + lensed_te**2, windows[3]),
        "TB": (tb, total * np.maximum(bb, ee - lensed_ee).clip(lensed_ee / 100), windows[3]),
    }
    ell = bandpowers.ell[used]
    return {
        x: Spectrum(ell, y, np.diag(variance / modes), w) for x, (y, variance, w) in found.items()
    }


def baseline_ratio(powers: FieldPowers, method: str, values: Mapping[str, float]) -> TensorRatio:
    """r from the BB of one map: the bands' mean ("none"), their "ilc" or a "parametric" fit."""
    fields, covariance = powers.fields, np.einsum("bpbq->bpq", powers.only("BB")[1])
    first, second = np.triu_indices(count := fields.mixing.shape[1])
    # The covariance of D_ff with D_fg is proportional to the total power between f and g.
    own = np.flatnonzero(first == second)[first]
    total = np.zeros((len(covariance), count, count))
    total[:, first, second] = covariance[:, own, range(len(own))] / np.sqrt(covariance[:, own, own])
    total[:, second, first] = total[:, first, second]
    laws = [fields.law("cmb"), fields.law("dust", values["dust_index"])]
    laws = laws[: count if method == "parametric" else 1]
    metric = np.broadcast_to(np.eye(count), total.shape) if method == "none" else total
    weights = constrained_weights(metric, np.transpose(laws)[None])[:, 0]
    cleaned = bb_between(powers, weights, weights)
    lensed, tensor = cleaned.theory("BB")
    weighted = np.linalg.solve(cleaned.covariance, tensor)
    precision = float(weighted @ tensor)
    return TensorRatio(float(weighted @ (cleaned.value - lensed)) / precision, precision**-0.5)
