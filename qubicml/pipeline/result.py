"""What `result.json` holds."""

from typing import Any

import numpy as np
from scipy.stats import chi2

from qubicml.spectra.analysis import BASELINES
from qubicml.spectra.cmb_powers import SIX_SPECTRA, baseline_ratio
from qubicml.spectra.likelihood import BestFit
from qubicml.spectra.spectra_file import Spectra

# A fit is doubted if noise would give a worse χ² less often than this.
LEAST_PROBABILITY = 1e-3


def result_of(
    spectra: Spectra, fit: BestFit, checks: dict[str, Any], doubts: list[str]
) -> dict[str, Any]:
    """Its spectra have the bins that all six share."""
    bins = slice(min(len(spectrum.ell) for spectrum in spectra.cmb.values()))
    rows: dict[str, Any] = {"ell": spectra.powers.ell[bins].tolist()}
    for name in SIX_SPECTRA:
        spectrum = spectra.cmb[name]
        columns = np.array([spectrum.value, spectrum.sigma, *spectrum.theory(name)])[:, bins]
        rows[name] = dict(
            zip(("value", "sigma", "lensed", "tensor"), columns.tolist(), strict=True)
        )
    freedom = fit.degrees_of_freedom
    if chi2.sf(fit.chi_squared, freedom) < LEAST_PROBABILITY:
        misfit = f"χ² is {fit.chi_squared:.0f} for {freedom} degrees of freedom"
        doubts = [*doubts, f"the model does not fit BB ({misfit}): free more of [likelihood]"]
    return {
        "r": fit.r.summary(),
        "doubts": doubts,
        "checks": checks | {"fit": {"chi_squared": fit.chi_squared, "freedom": freedom}},
        "parameters": fit.summary(),
        "r_baselines": {
            x: baseline_ratio(spectra.powers, x, fit.values)._asdict() for x in BASELINES
        },
        "spectra": rows,
    }
