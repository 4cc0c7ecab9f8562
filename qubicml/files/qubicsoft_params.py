"""The YAML settings of qubicsoft's frequency (FMM) and component (CMM) pipelines."""

from typing import Any

from qubicml.settings import PLANCK, ExternalBand, NoiseSettings


def noise_of_pipeline(given: dict[str, Any], components: bool) -> dict[str, Any]:
    """The section `noise` for a pipeline's `NOISE`.

    qubicsoft sees both bands through one atmosphere: that at 220 GHz in FMM, and at 150 GHz in CMM.
    """
    usual = NoiseSettings()
    emissivity = usual.emissivity_150 if components else usual.emissivity_220
    return {
        "detector_nep": float(given["detector_nep"]) * given["ndet"],
        "photon": True,
        "photon_factor_150": given["npho150"],
        "photon_factor_220": given["npho220"],
        "years": given["duration_150"],
        "years_220": given["duration_220"],
        "emissivity_150": emissivity,
        "emissivity_220": emissivity,
    }


def planck_bands(given: dict[str, Any]) -> list[ExternalBand]:
    """Those that CMM's `PLANCK` switches on."""
    return [band for name, band in PLANCK.items() if given[f"{name}GHz"]]
