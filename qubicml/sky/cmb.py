"""The CMB's power spectra, from CAMB."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

# Planck 2018 (TT, TE, EE + lowE + lensing).
COSMOLOGY = dict(H0=67.36, ombh2=0.02237, omch2=0.12, tau=0.0544, As=2.1e-9, ns=0.9649)
UNCERTAINTY = dict(H0=0.54, ombh2=0.00015, omch2=0.0012, tau=0.0073, As=3e-11, ns=0.0042)


def cmb_spectra(lmax: int, r: float = 0.0) -> NDArray:
    """Lensed C_ℓ in µK², as rows TT, EE, BB and TE from ℓ = 0, for the tensor-to-scalar ratio r."""
    if r < 0:
        raise ValueError(f"r cannot be negative, and is {r}")
    # Lensing's B modes at low ℓ come from E modes up to about ℓ = 2000.
    return _from_camb(max(lmax, 2000), float(r))[:, : lmax + 1]


@lru_cache(maxsize=8)
def _from_camb(lmax: int, r: float) -> NDArray:
    import camb

    parameters = camb.set_params(
        **COSMOLOGY, r=r, WantTensors=r > 0, lmax=lmax, lens_potential_accuracy=1
    )
    spectra = camb.get_results(parameters).get_total_cls(lmax, CMB_unit="muK", raw_cl=True)
    spectra = np.ascontiguousarray(spectra.T)
    spectra.flags.writeable = False
    return spectra


def tensor_spectra(lmax: int) -> NDArray:
    """What tensors add to `cmb_spectra`, for each unit of r, from the spectra at r = 0.1."""
    return (cmb_spectra(lmax, 0.1) - cmb_spectra(lmax)) / 0.1


@lru_cache(maxsize=8)
def temperature_responses(lmax: int) -> NDArray:
    """The change of ln C_ℓ^TT for one standard deviation of each parameter, as (parameter, ℓ)."""
    import camb

    def unlensed(**changes: float) -> NDArray:
        parameters = camb.set_params(**COSMOLOGY | changes)
        parameters.DoLensing, parameters.NonLinear = False, camb.model.NonLinear_none
        parameters.set_for_lmax(lmax + 50, lens_potential_accuracy=0)
        return camb.get_results(parameters).get_unlensed_scalar_cls(lmax)[2:, 0]

    moved = [unlensed(**{name: COSMOLOGY[name] + step}) for name, step in UNCERTAINTY.items()]
    return np.pad(np.log(moved / unlensed()), [(0, 0), (2, 0)])
