"""A run's report: one HTML page that holds its own figures."""

import json
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import cmbclean
from qubicml.files.maps_reader import read_maps
from qubicml.files.sky_file import healpix_table, read_columns
from qubicml.fitting.plots import plot_focal_plane
from qubicml.pages import embedded, render
from qubicml.pipeline import figures
from qubicml.settings import Settings


class FinishedRun(Protocol):
    """What the report and its template read of a run."""

    folder: Path
    settings: Settings
    chosen: Any
    simulated: bool
    details: dict[str, Any]
    versions: dict[str, str]

    @property
    def source(self) -> Any: ...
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
    folder, patch, fit = run.folder, run.source.patch, run.fit
    maps, cleaner = (
        read_maps(folder / "maps.fits"),
        cmbclean.load(folder / "cleaner.safetensors"),
    )
    result = json.loads((folder / "result.json").read_text("utf-8"))
    bands, sky = [f"{nu:.0f} GHz" for nu in maps.frequencies], maps.sky[..., patch.pixels]
    with healpix_table(folder / "cmb.fits") as table:
        mean, sigma = np.split(read_columns(table, range(6))[:, patch.pixels], 2)
    cleaned, errors = {"mean": mean}, {"standard deviation": sigma}
    if run.simulated:
        true = run.true_cmb
        residuals = sky - run.tables("truth.fits", 0, len(sky))[..., patch.pixels]
        cleaned = {"simulated": true} | cleaned
        errors["mean − simulated"] = mean - true
    else:
        residuals = np.subtract(*run.halves) / 2

    def by_stokes(stack: Any, columns: list[str]) -> Figure:
        return figures.map_grid(patch, np.swapaxes(stack, 0, 1), "IQU", columns)

    drawn = {
        "coverage": figures.map_grid(patch, [maps.coverage[:, patch.pixels]], [""], bands, "s"),
        "maps": by_stokes(sky, bands),
        "residuals": by_stokes(residuals, bands),
        "convergence": figures.convergence(run.details["maps"]["history"]),
        "cleaned": by_stokes(list(cleaned.values()), list(cleaned)),
        "uncertainty": by_stokes(list(errors.values()), list(errors)),
        "training": cmbclean.plot_training(cleaner.progress),  # type: ignore[arg-type]
        "spectra": figures.spectra(result),
        "likelihood": figures.likelihood(result, run.chosen.r if run.simulated else None),
    }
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
        fit=fit,
        calibration_rms=fit and np.sqrt(np.mean(patch.systematics[:, :, 1:, patch.deep] ** 2)),
        square_degrees=patch.deep.sum() * 41253 / (12 * patch.nside**2),
        method_names=figures.METHOD_NAMES,
        settings=run.settings.model_dump_json(indent=1, exclude_unset=True),
    )
