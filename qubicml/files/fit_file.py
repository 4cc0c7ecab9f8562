"""A fit as JSON: {"tau": {"value": ..., "sigma": ...}, ..., "fit": {...}}, in SI units."""

import json
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from inverses.fitting.null_space import covariance_root
from qubicml.atomic import replacing
from qubicml.errors import InputError, reading
from qubicml.fitting.result import Degeneracy, Estimate, Fit, Standing
from qubicml.instrument.constants import instrument_constant
from qubicml.settings import Section

VERSION = 1
DROP_COVARIANCE = "remove it to take the errors as independent"
Number = Annotated[float, Field(strict=True)]
Numbers = Number | list[Number | None] | None


class _Entry(Section):
    value: Numbers
    sigma: Numbers = None
    unit: str | None = None
    standing: Standing | list[Standing] = Standing.MEASURED
    applied: Numbers = None  # where the value is null


class _About(Section):
    model_config = ConfigDict(extra="ignore")  # what is derived, such as the p-value

    format: Literal["qubicml fit"] = "qubicml fit"
    format_version: int = VERSION
    blind: bool = False
    bilinear: bool = False
    converged: bool = True
    covariance_complete: bool = True
    chi_squared: float = 0.0
    degrees_of_freedom: int = 0
    degeneracies: tuple[Degeneracy, ...] = ()
    detector_chi_squared: tuple[Number, ...] = ()
    order: tuple[str, ...] = ()  # of the parameters in the covariance, since tools re-sort keys
    covariance: list[list[Number]] | None = None  # the rows of its lower triangle


class _Document(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Entry]

    fit: _About = _About()


def _with_nulls(values: NDArray) -> Any:
    return np.where(np.isnan(values), np.array(None), values).tolist()


def write_fit(path: str | PathLike, fit: Fit, overwrite: bool = False) -> None:
    """A calibration's values and covariance, as JSON."""
    document: dict[str, dict[str, Any]] = {}
    for name, estimate in fit.estimates.items():
        document[name] = {
            "value": _with_nulls(estimate.value),
            "sigma": _with_nulls(estimate.sigma),
            "unit": estimate.unit,
            "standing": estimate.standing.tolist(),
        }
        if (np.isnan(estimate.value) & np.isfinite(estimate.applied)).any():
            document[name]["applied"] = _with_nulls(estimate.applied)
    about = {"format": "qubicml fit", "format_version": VERSION, "warnings": fit.warnings}
    about |= {"p_value": fit.p_value} | {
        k: x for k, x in vars(fit).items() if k in _About.model_fields
    }
    del about["covariance"]
    about["detector_chi_squared"] = fit.detector_chi_squared.tolist()
    about["order"] = list(fit.estimates)
    about["covariance"] = [row[: place + 1].tolist() for place, row in enumerate(fit.covariance)]

    def lines(members: dict[str, Any], indent: str) -> str:
        """A line for each field, however long its list."""
        fields = [
            f'{indent}  "{key}": '
            + (lines(x, indent + "  ") if isinstance(x, dict) else to_json(x).decode())
            for key, x in members.items()
        ]
        return "{\n" + ",\n".join(fields) + f"\n{indent}}}"

    with replacing(path, overwrite) as temporary:
        temporary.write_text(lines(document | {"fit": about}, "") + "\n", "utf-8")


def read_fit(path: str | PathLike) -> Fit:
    """A fit that `write_fit` wrote, or one written by hand with only values and their sigmas."""
    with reading(path, "a fit in JSON"):
        given = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
        if not isinstance(given, dict) or not set(given) - {"fit"}:
            raise InputError('holds no parameter, such as {"tau": {"value": 0.01, "sigma": 0}}')
        found = dict(given.get("fit", {})).get("format_version")
        if isinstance(found, int) and found > VERSION:
            raise InputError(
                f"format version {found} needs a newer qubicml; this one reads {VERSION}"
            )
        try:
            document = _Document.model_validate(given)
        except ValidationError as failure:
            error = failure.errors()[0]
            raise InputError(f"{'.'.join(map(str, error['loc'][:2]))}: {error['msg']}") from None
        about, entries = document.fit, document.__pydantic_extra__
        order = about.order if about.covariance and about.order else list(entries)
        if sorted(order) != sorted(entries):
            raise InputError(f"fit.covariance is for {', '.join(order)}: {DROP_COVARIANCE}")
        estimates = {name: _estimate(name, entries[name]) for name in order}
        fields = about.model_dump(exclude={"format", "format_version", "order"})
        fields |= {
            "degeneracies": about.degeneracies,
            "detector_chi_squared": np.array(about.detector_chi_squared),
            "covariance": _covariance(about.covariance, estimates),
        }
        return Fit(estimates, **fields)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"{repeated[0]} is given twice")
    return dict(pairs)


def _estimate(name: str, entry: _Entry) -> Estimate:
    # The unit of any other operator's parameter is checked when the fit is applied to its chain.
    constant = instrument_constant(name)
    unit = constant.unit if constant else entry.unit or ""
    if entry.unit not in (None, unit):
        raise InputError(f"{name} must be in {unit or 'no unit'}, not {entry.unit!r}")
    value = np.array(entry.value, dtype=float)
    if np.isnan(value).all() and not {"standing", "applied"} & entry.model_fields_set:
        raise InputError(f"the value of {name} is null: give a number, or leave {name} out")
    beside = entry.sigma, entry.applied, entry.standing
    if any(np.array(x).shape not in ((), value.shape) for x in beside):
        raise InputError(f"the lists of {name} differ in length")
    sigma, applied = (
        np.array(x, dtype=float) + np.zeros(value.shape) for x in (entry.sigma, entry.applied)
    )
    if (sigma < 0).any():
        raise InputError(f"the sigma of {name} is negative")
    unknown = np.isnan(value)
    return Estimate(
        value=value,
        sigma=np.where(unknown, np.nan, np.nan_to_num(sigma)),
        unit=unit,
        standing=np.where(unknown, Standing.UNDETERMINED, entry.standing),
        applied=np.where(unknown, applied, value),
    )


def _covariance(triangle: list[list[float]] | None, estimates: dict[str, Estimate]) -> NDArray:
    """Scaled to the sigmas, so that editing one of those takes effect."""
    sigmas = np.concatenate([estimate.sigma.ravel() for estimate in estimates.values()])
    if triangle is None:
        return np.diag(np.nan_to_num(sigmas) ** 2)
    if [len(row) for row in triangle] != list(range(1, len(sigmas) + 1)):
        raise InputError(
            f"fit.covariance is not the lower triangle for {len(sigmas)} values: {DROP_COVARIANCE}"
        )
    matrix = np.zeros((len(sigmas),) * 2)
    matrix[np.tril_indices(len(sigmas))] = np.concatenate(triangle)
    matrix += np.tril(matrix, -1).T
    stored, root = np.sqrt(matrix.diagonal().clip(0)), covariance_root(matrix)
    if (np.abs(root @ root.T - matrix) > 1e-4 * stored * stored[:, None]).any():
        raise InputError("fit.covariance is not positive")
    sigmas = np.where(np.isnan(sigmas), stored, sigmas)
    factors = np.divide(sigmas, stored, out=np.zeros(len(sigmas)), where=stored > 0)
    matrix *= factors * factors[:, None]
    np.fill_diagonal(matrix, sigmas**2)
    return matrix
