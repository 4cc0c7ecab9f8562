"""The YAML settings of qubicsoft's frequency (FMM) and component (CMM) pipelines, and of its fits.

A key is named by its path, as in `QUBIC.NOISE.ndet`. docs/qubicsoft.md says what each one does.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from qubicml.errors import InputError
from qubicml.files.qubicsoft_dict import settings_from_dict
from qubicml.settings import PLANCK, NoiseSettings, Settings, unknown_key, validate

#: What both pipelines take from their `pipeline_demo.dict`, where that is not our default.
DEMO = {"seed": 1, "duration": 20, "synthbeam_peak150_fwhm": 0.39268176}

# Keys that are one of ours under another name.
RENAMED = {
    "CMB.seed": "run.seed",
    "CMB.r": "run.r",
    "QUBIC.instrument": "instrument.type",
    "QUBIC.configuration": "instrument.config",
    "QUBIC.npointings": "scan.pointings",
    "QUBIC.nsub_in": "truth.sub_bands",
    "QUBIC.nsub_out": "instrument.sub_bands",
    "QUBIC.nrec": "instrument.maps",
    "QUBIC.convolution_in": "instrument.peak_gaussian",
    "QUBIC.dtheta": "scan.radius_deg",
    "QUBIC.NOISE.seed_noise": "noise.seed",
    "QUBIC.SYNTHBEAM.synthbeam_kmax": "instrument.kmax",
    "QUBIC.SYNTHBEAM.synthbeam_fraction": "instrument.peak_fraction",
    "SKY.nside": "sky.nside",
    "SKY.RA_center": "scan.ra_deg",
    "SKY.DEC_center": "scan.dec_deg",
    "Spectrum.dl": "run.bin_width",
    "Spectrum.lmin": "run.ell_min",
}
SAMPLER = {
    "MCMC.nwalkers": "likelihood.walkers",
    "MCMC.nsteps": "likelihood.steps",
    "MCMC.discard": "likelihood.discard",
}
PARAMETERS = {
    "cmb.r": "r",
    "cmb.Alens": "lensing",
    "dust.Ad": "dust_amplitude",
    "dust.alphad": "dust_slope",
    "dust.betad": "dust_index",
    "synchrotron.As": "synchrotron_amplitude",
    "synchrotron.alphas": "synchrotron_slope",
    "synchrotron.betas": "synchrotron_index",
    "correlation.eps": "correlation",
}
#: The keys of `NOISE`, with the component pipeline's defaults.
NOISE = dict(ndet=1, npho150=1, npho220=1, detector_nep=4.7e-17, duration_150=3, duration_220=3)


def _under(**groups: str) -> list[str]:
    return [f"{group}.{key}" for group, keys in groups.items() for key in keys.split()]


# These steer qubicsoft's own solvers, starting points, plots and folders.
WITHOUT_EFFECT = [
    *("foldername", "filename", "save_iter", "lastite", "simulation_path", "name"),
    *_under(
        Foregrounds="fit_components blind_method Dust.nside_beta_in CO.polarization_fraction",
        QUBIC="convolution_out bandpass_correction preconditioner GAIN.seed",
        SKY="coverage_cut",
        PLANCK="seed_noise nsub_planck",
        Pipeline="mapmaking spectrum",
        PCG="n_iter_pcg n_init_iter_pcg n_iter_loop tol_pcg tol_rms ites_to_converge seed_start "
        "preconditioner initial_guess_intensity_to_zero fix_pixels_outside_patch gif do_gif "
        "resolution_plot reso_plot fwhm_plot",
        INITIAL="fwhm0 sig_map_noise global_I global_P",
        Spectrum="lmax aposize plot_spectrum",
        Plots="conv_beta conv_gain conv_rms maps",
        MCMC="verbose",
    ),
    *(f"INITIAL.qubic_patch_{s}_{x}" for s in "IP" for x in ("cmb", "dust", "sync", "co")),
    *(f"{parameter}.{key}" for parameter in PARAMETERS for key in ("init_average", "init_std")),
]


class _Keys:
    """A file's values by their paths. It notes which are asked for, so that others are refused."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.values, self.known = dict(_flattened(given)), list(WITHOUT_EFFECT)
        #: Our settings as they are found, and the key that each came from.
        self.sections: dict[str, dict[str, Any]] = {}
        self.names: dict[str, str] = {}

    def get(self, key: str, default: Any = None) -> Any:
        self.known.append(key)
        return default if self.values.get(key) is None else self.values[key]

    def switch(self, key: str, default: bool = False) -> bool:
        return _as_switch(key, self.get(key, default))

    def number(self, key: str, default: float) -> float:
        return _as_number(key, self.get(key, default))

    def only(self, key: str, *allowed: Any, advice: str = "") -> Any:
        """The value, which must be one of those allowed. The first is the default."""
        if (value := self.get(key, allowed[0])) not in allowed:
            advice = advice or f"it must be {' or '.join(map(repr, allowed))}"
            raise InputError(f"{key} = {value!r} is not supported: {advice}")
        return value

    def put(self, name: str, value: Any, key: str | None = None) -> None:
        section, field = name.split(".")
        self.sections.setdefault(section, {})[field] = value
        self.names[name] = key or name

    def rename(self, names: Mapping[str, str]) -> None:
        for key, name in names.items():
            if (value := self.get(key)) is not None:
                self.put(name, value, key)

    def settings(self) -> Settings:
        for key in self.values.keys() - self.known:
            raise unknown_key(key, self.known)
        return validate(self.sections, self.names)


def _flattened(given: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in given.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            # YAML reads 1e-17, which has no point, as text.
            number = isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+[eE][-+]?\d+", value)
            yield f"{prefix}{key}", _as_number(f"{prefix}{key}", value) if number else value


def _as_switch(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{key} must be true or false, not {value!r}")
    return value


def _as_number(key: str, value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise InputError(f"{key} must be a number, not {value!r}") from None


def parse_yaml(text: str) -> dict[str, Any]:
    """As plain data. Aliases are refused, since a few of them can stand for any amount of it."""
    import yaml

    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.SafeLoader)):
        raise InputError("YAML's aliases, such as *name, are not read")
    if not isinstance(given := yaml.safe_load(text) or {}, dict):
        raise InputError("expected lines of 'key: value'")
    return given


def settings_from_params(given: Mapping[str, Any]) -> Settings:
    """For FMM's `params.yaml`, CMM's `params.yml`, or the `fit_params.yml` of either."""
    keys = _Keys(given)
    if "MCMC" in given or "cmb" in given:
        _read_fit(keys)
    elif any(key.startswith("Foregrounds.Dust.") for key in keys.values):
        _read_pipeline(keys, components=True)
        _read_cmm(keys)
    else:
        _read_pipeline(keys, components=False)
        _read_fmm(keys)
    return keys.settings()


def noise_of_pipeline(given: Mapping[str, float], components: bool) -> dict[str, Any]:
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


def _read_pipeline(keys: _Keys, components: bool) -> None:
    """What the two pipelines share."""
    keys.only("CMB.cmb", True)
    keys.only("CMB.Alens", 1)
    keys.only("QUBIC.POINTINGS.realistic_scanning_strategy", False)
    keys.only("QUBIC.POINTINGS.pointings_file", None, advice="give it with --pointing")
    scans = (f"{kind}_pointing" for kind in ("random", "sweeping", "repeat"))
    scan = {name: keys.switch(f"QUBIC.POINTINGS.{name}") for name in scans}
    keys.sections = settings_from_dict(DEMO | scan).model_dump(exclude_unset=True)
    noise = {name: keys.number(f"QUBIC.NOISE.{name}", usual) for name, usual in NOISE.items()}
    for name, value in noise.items():
        if not (value > 0 if name.startswith("duration") else value >= 0):
            raise InputError(f"QUBIC.NOISE.{name} cannot be {value:g}")
    keys.sections["noise"] = noise_of_pipeline(noise, components)
    bands = 1 if keys.only("QUBIC.instrument", "DB", "UWB", "MB") == "MB" else 2
    keys.sections["instrument"] |= dict(type="DB", sub_bands=8, maps=bands, peak_gaussian=False)
    keys.put("run.cleaner", False)
    keys.rename(RENAMED)
    if keys.get("QUBIC.nsub_in") == keys.sections["instrument"]["sub_bands"]:
        del keys.sections["truth"]


def _put_sky(keys: _Keys, presets: list[str]) -> None:
    keys.put("run.pysm", presets)
    keys.put("run.foregrounds", bool(presets))


def _put_planck(keys: _Keys, names: Iterable[int], bandwidth: float = 0.2) -> None:
    if not (level := keys.number("PLANCK.level_noise_planck", 1)) > 0:
        raise InputError(f"PLANCK.level_noise_planck = {level:g} is not supported: use a small one")
    bands, smoothed = [], keys.switch("QUBIC.convolution_in")
    for band in (PLANCK[name] for name in names):
        noise = [level * x for x in band.noise_uk_arcmin]
        changed = dict(relative_bandwidth=bandwidth, fwhm_deg=band.fwhm_deg * smoothed)
        bands.append(dict(band, noise_uk_arcmin=noise, **changed))
    keys.put("run.external", bands, "PLANCK.bandwidth_planck")


def _read_fmm(keys: _Keys) -> None:
    presets = {"Dust": "d0", "Synchrotron": "s0"}
    _put_sky(keys, [x for name, x in presets.items() if keys.switch(f"Foregrounds.{name}")])
    keys.only("PLANCK.weight_planck", 0, advice="in the patch, Planck enters only the spectra")
    keys.put("run.outside_patch", keys.switch("PLANCK.external_data"))
    _put_planck(keys, PLANCK, keys.number("PLANCK.bandwidth_planck", 0.2))


def _read_cmm(keys: _Keys) -> None:
    keys.only("PLANCK.weight_planck", 1, advice="Planck counts by its noise in every pixel")
    for key, value in {
        "PLANCK.fwhm_weight_planck": 0,
        "PCG.fixI": False,
        "Foregrounds.Dust.l_corr": 10_000_000,
        "Foregrounds.CO.nu0": 230.538,
    }.items():
        keys.only(key, value)
    _put_planck(keys, [name for name in PLANCK if keys.switch(f"PLANCK.{name}GHz")])
    presets, components, fit = [], ["cmb"], []
    fitting = keys.switch("Foregrounds.fit_mixing_matrix")
    for title, models in ("Dust", ("d0", "d1")), ("Synchrotron", ("s0", "s1")):
        own, name = f"Foregrounds.{title}", title.lower()
        keys.only(f"{own}.nu0", 150)
        keys.only(f"{own}.amplification", 1)
        presets += [keys.only(f"{own}.model", *models)] * keys.switch(f"{own}.{title}_in")
        blind = keys.only(f"{own}.type", "parametric", "blind") == "blind"
        start = keys.get(f"{own}.beta_init")
        if keys.switch(f"{own}.{title}_out"):
            components.append(name)
            fit += [f"{'spectrum' if blind else 'beta'}_{name}"] * fitting
            if start:
                index = start[0] if isinstance(start, list) else start
                keys.put(f"separation.beta_{name}", _as_number(f"{own}.beta_init", index))
    if "synchrotron" in components:
        keys.put("likelihood.synchrotron_amplitude", "free")
    _put_sky(keys, presets + ["co2"] * keys.switch("Foregrounds.CO.CO_in"))
    keys.put("run.components", components + ["co"] * keys.switch("Foregrounds.CO.CO_out"))
    keys.put("separation.fit", fit + ["gains"] * keys.switch("QUBIC.GAIN.fit_gain"))
    for kind, key, name in (
        ("spectrum", "Foregrounds.bin_mixing_matrix", "separation.bins"),
        ("beta", "Foregrounds.Dust.nside_beta_out", "separation.index_nside"),
    ):
        if (value := keys.number(key, 0)) and any(x.startswith(kind) for x in fit):
            keys.put(name, value)
    if scatter := keys.number("QUBIC.GAIN.sig_gain", 0):
        keys.put("run.detector_scatter", {"gain": scatter}, "QUBIC.GAIN.sig_gain")


def _read_fit(keys: _Keys) -> None:
    keys.only("Spectrum.sample_variance", True)
    keys.only("Spectrum.diagonal", False)
    keys.only("Spectrum.nbins", None, advice="every bin is used, by its weight")
    for key in "MCMC.nus_qubic", "MCMC.comp_qubic":
        if not all(_switches(keys, key)):
            raise InputError(f"{key} with false is not supported: all of QUBIC's data are fitted")
    if chosen := _switches(keys, "MCMC.nus_planck"):
        if len(chosen) != len(PLANCK):
            raise InputError(f"MCMC.nus_planck needs one value for each of {len(PLANCK)} bands")
        keys.put("run.external", [x for x, on in zip(PLANCK.values(), chosen, strict=True) if on])
    keys.rename(SAMPLER)
    for key, name in PARAMETERS.items():
        bounds = {"low": keys.get(f"{key}.bound_min"), "high": keys.get(f"{key}.bound_max")}
        if (fit := keys.get(f"{key}.fit")) is False:
            raise InputError(f"{key}.fit must be true, or the value at which it is fixed")
        if fit is not None:
            keys.put(
                f"likelihood.{name}", bounds if fit is True else _as_number(f"{key}.fit", fit), key
            )


def _switches(keys: _Keys, key: str) -> list[bool]:
    values = keys.get(key, [])
    return [_as_switch(key, x) for x in (values if isinstance(values, list) else [values])]
