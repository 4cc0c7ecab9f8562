"""qubicsoft's `.dict` settings, read as data: literals and arithmetic, never code."""

import ast
import operator
import re
import warnings
from typing import Any

from qubicml.errors import InputError
from qubicml.instrument.calibration_files import USUAL_NAMES
from qubicml.settings import MAX_SUB_BANDS, Settings, unknown_key, validate

RENAMED = {
    "config": "instrument.config",
    "instrument_type": "instrument.type",
    "filter_nu": "instrument.frequency_ghz",
    "filter_relative_bandwidth": "instrument.relative_bandwidth",
    "filter_bandwidth": "instrument.bandwidth_ghz",
    "nf_sub": "instrument.sub_bands",
    "nf_recon": "instrument.maps",
    "synthbeam_kmax": "instrument.kmax",
    "synthbeam_fraction": "instrument.peak_fraction",
    "synthbeam_peak150_fwhm": "instrument.peak_fwhm_deg",
    "detector_ngrids": "instrument.grids",
    "detector_tau": "instrument.tau_s",
    "polarizer": "instrument.polariser",
    "focal_length": "instrument.focal_length_m",
    "beam_shape": "calibration.beam_shape",
    "detarray": "calibration.detectors",
    "hornarray": "calibration.horns",
    "optics": "calibration.optics",
    "primbeam": "calibration.beam",
    "synthbeam": "calibration.peaks",
    "hardware": "calibration.hardware",
    "nside": "sky.nside",
    "kind": "sky.stokes",
    "temperature": "sky.temperature_k",
    "atmosphere_transmission": "sky.atmosphere_transmission",
    "RA_center": "scan.ra_deg",
    "DEC_center": "scan.dec_deg",
    "period": "scan.period_s",
    "date_obs": "scan.start",
    "latitude": "scan.latitude_deg",
    "longitude": "scan.longitude_deg",
    "seed": "scan.seed",
    "npointings": "scan.pointings",
    "dtheta": "scan.radius_deg",
    "nhwp_angles": "scan.repeats",
    "hwp_stepsize": "scan.plate_step_deg",
    "duration": "scan.duration_h",
    "angspeed": "scan.azimuth_speed_deg_s",
    "delta_az": "scan.azimuth_range_deg",
    "nsweeps_per_elevation": "scan.sweeps_per_elevation",
    "dead_time": "scan.turnaround_s",
    "angspeed_psi": "scan.pitch_speed_deg_s",
    "maxpsi": "scan.pitch_limit_deg",
    "detector_nep": "noise.detector_nep",
    "detector_fknee": "noise.knee_hz",
    "detector_fslope": "noise.slope",
    "photon_noise": "noise.photon",
    "effective_duration": "noise.years",
    "effective_duration150": "noise.years",
    "effective_duration220": "noise.years_220",
    "TemperatureAtmosphere150": "noise.atmosphere_150_k",
    "TemperatureAtmosphere220": "noise.atmosphere_220_k",
    "EmissivityAtmosphere150": "noise.emissivity_150",
    "EmissivityAtmosphere220": "noise.emissivity_220",
    "tol": "solver.tolerance",
    "maxiter": "solver.max_passes",
}
STRATEGIES = {
    "random_pointing": "random",
    "repeat_pointing": "repeat",
    "sweeping_pointing": "sweep",
    "sweeping_pointing_deadtime": "sweep",
}
SWITCHES = (
    *STRATEGIES,
    *("MultiBand", "noiseless", "interp_projection", "use_synthbeam_fits_file", "random_hwp"),
)
# Physics that is not modelled: refused unless False or None.
UNSUPPORTED = (
    *("absolute", "ripples", "center_detector", "psd", "bandwidth", "sigma", "weights"),
    "get_many_frequencies_analytically",
)
# These steer qubicsoft's own machinery, or nothing at all.
WITHOUT_EFFECT = (
    *("debug", "verbose", "block", "max_nbytes", "comm", "nprocs_instrument", "nprocs_sampling"),
    *("summer", "nripples", "twosided", "detector_ncorr", "type_instrument", "analytical"),
)
KNOWN = [*RENAMED, *SWITCHES, *UNSUPPORTED, *WITHOUT_EFFECT, "fix_azimuth"]

ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def parse_dict(text: str) -> dict[str, Any]:
    """The `key = value` lines of `text`. A later line replaces an earlier one, as in qubicsoft."""
    # qubicsoft ignores indentation, and whatever follows the backslash of a continued line.
    lines = (re.sub(r"^([^#]*\\)\s*(#.*)?$", r"\1", line.strip()) for line in text.splitlines())
    try:
        statements = ast.parse("\n".join(lines)).body
    except SyntaxError as error:
        raise InputError(f"line {error.lineno}: " * bool(error.lineno) + error.msg) from None
    except (RecursionError, MemoryError):
        raise InputError("a value is nested too deeply") from None
    values: dict[str, Any] = {}
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=key)], value=node):
                try:
                    values[key] = _evaluate(node, values)
                except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
                    raise InputError(f"line {statement.lineno}, {key}: {error}") from None
            case _:
                raise InputError(f"line {statement.lineno}: expected 'key = value'")
    return values


def _evaluate(node: ast.expr | None, earlier: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value=int() | float() | str() | None as value):
            return value
        case ast.Name(id=name) if name in earlier and not isinstance(earlier[name], list | dict):
            return earlier[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_evaluate(item, earlier) for item in items]
        case ast.Dict(keys=keys, values=items):
            pairs = zip(keys, items, strict=True)
            return {_evaluate(key, earlier): _evaluate(item, earlier) for key, item in pairs}
        case ast.UnaryOp(op=sign, operand=only) if type(sign) in ARITHMETIC:
            return ARITHMETIC[type(sign)](_number(only, earlier))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in ARITHMETIC:
            return ARITHMETIC[type(sign)](_number(left, earlier), _number(right, earlier))
    raise ValueError("only numbers, quoted text, True, False, None, lists and arithmetic are read")


def _number(node: ast.expr, earlier: dict[str, Any]) -> float:
    """Arithmetic is on floats, so that no expression can take long."""
    value = _evaluate(node, earlier)
    if not isinstance(value, int | float):
        raise ValueError("arithmetic needs real numbers")
    return float(value)


def settings_from_dict(given: dict[str, Any]) -> Settings:
    """Translate qubicsoft's keys, with qubicsoft's conventions."""
    _refuse_what_is_not_modelled(given)
    values = {key: value for key, value in given.items() if value is not None}
    _resolve_bands(values)
    _resolve_calibration_names(values)
    if not values.get("sweeping_pointing_deadtime"):
        values.pop("dead_time", None)
    chosen = [kind for key, kind in STRATEGIES.items() if values.get(key)]
    if len(chosen) > 1:
        raise InputError(f"only one of {', '.join(STRATEGIES)} may be True")
    kind = chosen[0] if chosen else "random"
    stepped = kind == "sweep" and not values.get("random_hwp")
    sections: dict[str, dict[str, Any]] = {
        "instrument": {"spectrum": "qubicsoft"},
        "calibration": {"peaks_nside": values.get("nside", 256), "peaks_hold_secondary_beam": True},
        "sky": {
            "projection": "bilinear" if values.get("interp_projection") else "nearest",
            "transport": not values.get("interp_projection"),
        },
        "scan": {
            "kind": kind,
            "astrometry": "qubicsoft",
            "plate": "qubicsoft" if stepped else "random",
        },
        "noise": {"simulate": not values.get("noiseless"), "photon": False},
    }
    sections["noise"]["estimate"] = "detector_nep" not in values
    for key, name in RENAMED.items():
        if key in values:
            section, field = name.split(".")
            sections.setdefault(section, {})[field] = values[key]
    fixed = values.get("fix_azimuth")
    if kind == "sweep" and isinstance(fixed, dict) and fixed.get("apply"):
        sections["scan"] |= _fixed_to_the_ground(fixed)
    return validate(sections, {name: key for key, name in RENAMED.items() if key in given})


def _refuse_what_is_not_modelled(given: dict[str, Any]) -> None:
    for key, value in given.items():
        if key not in KNOWN:
            raise unknown_key(key, KNOWN)
        if key in UNSUPPORTED and value:
            raise InputError(f"{key} = {value!r} is not supported")
        if key in SWITCHES and value not in (True, False, None):
            raise InputError(f"{key} must be True or False, not {value!r}")


def _resolve_bands(values: dict[str, Any]) -> None:
    for key in ("filter_nu", "filter_bandwidth"):
        if isinstance(values.get(key), int | float):
            values[key] = max(min(values[key], 1e300), -1e300) / 1e9
    if not values.get("MultiBand"):
        for key in ("nf_sub", "nf_recon", "instrument_type"):
            values.pop(key, None)
        return
    if "instrument_type" in values:  # each type has its own bands
        values.pop("filter_nu", None)
    values.setdefault("instrument_type", "MB")
    if "nf_recon" in values:
        values["nf_recon"] = _number_of_maps(values["nf_recon"], values.get("nf_sub", 1))


def _number_of_maps(given: Any, sub_bands: Any) -> Any:
    """The most maps, up to the greatest number asked for, that hold whole sub-bands each.

    qubicsoft's scripts loop over a list of numbers. Anything else odd is left for `validate`.
    """
    asked = given if isinstance(given, list) else [given]
    if not asked or any(x not in range(1, MAX_SUB_BANDS + 1) for x in (*asked, sub_bands)):
        return given
    if max(asked) > sub_bands:
        return max(asked)
    maps = max(count for count in range(1, int(max(asked)) + 1) if sub_bands % count == 0)
    if asked != [maps]:
        warnings.warn(
            f"nf_recon = {given} is not one number that divides nf_sub = {sub_bands}: using {maps}",
            stacklevel=2,
        )
    return maps


def _fixed_to_the_ground(fixed: dict) -> dict[str, Any]:
    """The scan's settings for the entries of `fix_azimuth`."""
    if absent := [key for key in ("az", "el", "el_step") if key not in fixed]:
        raise InputError(f"fix_azimuth lacks {', '.join(absent)}")
    warnings.warn(
        "fix_azimuth: the scan is qubicsoft's, but the sky turns behind it and the maps are "
        "Galactic, whereas qubicsoft holds the sky still",
        stacklevel=2,
    )
    scan = {"centre_deg": (fixed["az"], fixed["el"]), "elevation_step_deg": fixed["el_step"]}
    scan |= {"plate": "fixed"} if fixed.get("fix_hwp") else {}
    return scan | ({"pitch_limit_deg": 0} if fixed.get("fix_pitch") else {})


def _resolve_calibration_names(values: dict[str, Any]) -> None:
    """Drop the usual names, with or without their wildcards filled in: they mean the built-ins."""
    if not values.get("use_synthbeam_fits_file"):
        values.pop("synthbeam", None)
    for key in ("detarray", "hornarray", "optics", "primbeam"):
        name = re.sub(r"_(FI|TD)(?=[_.])", "_CC", str(values.get(key)))
        name = re.sub(r"PrimBeam_v[\dx]", "PrimBeam_vX", re.sub(r"_(150|220)\.", "_FFF.", name))
        if name in USUAL_NAMES.values():
            del values[key]
