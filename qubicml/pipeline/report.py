"""A run's report: one HTML page that holds its own figures."""

import json
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import cmbclean
from qubicml.data.external import pixel_noise
from qubicml.files.maps_reader import read_maps
from qubicml.files.sky_file import healpix_table, read_columns
from qubicml.fitting.plots import plot_focal_plane
from qubicml.pages import embedded, render
from qubicml.pipeline import figures
from qubicml.settings import Settings
from qubicml.spectra.likelihood import Likelihood
from qubicml.spectra.spectra_file import load_spectra


class FinishedRun(Protocol):
    """What the report and its template read of a run."""

    folder: Path
    settings: Settings
    chosen: Any
    simulated: bool
    details: dict[str, Any]
    versions: dict[str, str]

    @property
    def patch(self) -> Any: ...
    @property
    def likelihood(self) -> Any: ...
    @property
    def fit(self) -> Any: ...
    @property
    def acquisition(self) -> Any: ...
    @property
    def halves(self) -> NDArray: ...
    @property
    def true_cmb(self) -> NDArray: ...
    def tables(self, name: str, first: int, count: int) -> NDArray: ...


def report(run: FinishedRun) -> str:
    folder, patch, fit = run.folder, run.patch, run.fit
    maps = read_maps(folder / "maps.fits")
    result = json.loads((folder / "result.json").read_text("utf-8"))
    bands = [f"{nu:.0f} GHz" for nu in maps.frequencies]
    sky, sigma = maps.sky[..., patch.pixels], maps.sigma[..., patch.pixels]
    depth = sigma / pixel_noise((1, 1), patch.nside)
    depth = np.array([depth[:, 0], np.sqrt(np.mean(depth[:, 1:] ** 2, 1))])
    drawn = {
        "coverage": figures.map_grid(patch, [maps.coverage[:, patch.pixels]], [""], bands, "s"),
        "depth": figures.map_grid(patch, depth, ["I", "Q and U"], bands, "µK·arcmin"),
        "maps": _by_stokes(patch, sky, bands),
        "convergence": figures.convergence(run.details["maps"]["history"]),
        "spectra": figures.spectra(result),
        "likelihood": figures.likelihood(result, run.chosen.r if run.simulated else None),
    } | _fit_figures(run, result)
    pulls = None
    if run.simulated:
        pulls = (sky - run.tables("truth.fits", 0, len(sky))[..., patch.pixels]) / sigma
    elif run.chosen.cleaner:
        pulls = np.subtract(*run.halves) / 2 / sigma
    if pulls is not None:
        drawn["residuals"] = _by_stokes(patch, pulls, bands, "σ")
    if names := run.chosen.components:
        components = read_maps(folder / "components.fits").sky[..., patch.pixels]
        drawn |= {
            name: _by_stokes(patch, [x], [name]) for name, x in zip(names, components, strict=True)
        }
    if run.chosen.cleaner:
        drawn |= _cleaner_figures(run)
    if fit and any(estimate.value.size > 2 for estimate in fit.estimates.values()):
        drawn["detectors"] = plot_focal_plane(fit, run.acquisition)
    return render(
        "qubicml.pipeline",
        "report.html",
        images={name: embedded(figure) for name, figure in drawn.items()},
        result=result,
        run=run,
        patch=patch,
        bands=bands,
        chi_squared=[maps.chi_squared_of(band) for band in range(len(bands))],
        depths=np.median(depth[..., patch.deep], -1).T,
        widths=None if pulls is None else np.sqrt(np.mean(pulls[..., patch.deep] ** 2, -1)),
        fit=fit,
        square_degrees=patch.deep.sum() * 41253 / (12 * patch.nside**2),
        method_names=figures.METHOD_NAMES,
        settings=run.settings.model_dump_json(indent=1, exclude_unset=True),
    )


def _by_stokes(patch: Any, stack: Any, columns: list[str], unit: str = "µK") -> Figure:
    return figures.map_grid(patch, np.swapaxes(stack, 0, 1), "IQU", columns, unit)


def _fit_figures(run: FinishedRun, result: dict[str, Any]) -> dict[str, Figure]:
    powers = load_spectra(run.folder / "spectra.safetensors").powers
    fields, sub_bands = powers.fields, run.acquisition.instrument.sub_bands
    # Each of the instrument's bands is the weighted mean of its sub-bands.
    frequencies = fields.bandpasses @ fields.frequencies
    owners = [f"{x.band} GHz" for x in sub_bands]
    owners += [f"external {nu:.0f}" for nu in frequencies[len(sub_bands) :]]
    bands = {
        name: np.average(fields.mixing, 0, fields.weights * np.equal(owners, name))
        for name in owners
    }
    values = {name: found["value"] for name, found in result["parameters"].items()}
    chain = Likelihood(powers, run.likelihood).sample(run.chosen.seed)
    return {
        "bands": figures.band_spectra(powers, values, bands),
        "corner": figures.corner_plot(chain, {"r": run.chosen.r} if run.simulated else {}),
    }


def _cleaner_figures(run: FinishedRun) -> dict[str, Figure]:
    patch, cleaner = run.patch, cmbclean.load(run.folder / "cleaner.safetensors")
    with healpix_table(run.folder / "cmb.fits") as table:
        mean, sigma = np.split(read_columns(table, range(6))[:, patch.pixels], 2)
    cleaned = ({"simulated": run.true_cmb} if run.simulated else {}) | {"mean": mean}
    drawn = {
        "cleaned": _by_stokes(patch, list(cleaned.values()), list(cleaned)),
        "uncertainty": _by_stokes(patch, [sigma], ["σ"]),
        "training": cmbclean.plot_training(cleaner.progress),  # type: ignore[arg-type]
    }
    if run.simulated:
        drawn["errors"] = _by_stokes(
            patch, [(mean - run.true_cmb) / sigma], ["mean − simulated"], "σ"
        )
    return drawn
