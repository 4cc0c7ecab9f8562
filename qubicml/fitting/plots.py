"""Figures of a fit. Each function returns a matplotlib `Figure`, for its `savefig`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from inverses.fitting.null_space import covariance_root
from qubicml.errors import InputError
from qubicml.fitting.result import Fit
from qubicml.instrument.acquisition import Acquisition
from qubicml.mapmaking.maps import Maps
from qubicml.plots import COLOURS, plot_detectors, project_patch

# The radii, in σ, that hold 68% and 95% of a two-dimensional Gaussian.
CONTOURS = 1.515, 2.486


def _label(fit: Fit, name: str) -> str:
    return f"{name} ({fit[name].unit})" if fit[name].unit else name


def plot_focal_plane(fit: Fit, acquisition: Acquisition) -> Figure:
    """Each detector's fitted values and its reduced χ², with a row for each plane and grid.

    Undetermined values are grey.
    """
    shape = acquisition.tod_shape[:2]
    panels = {_label(fit, name): estimate.value for name, estimate in fit.estimates.items()}
    panels["reduced χ²"] = np.where(fit.detector_chi_squared > 0, fit.detector_chi_squared, np.nan)
    panels = {title: x.reshape(shape) for title, x in panels.items() if x.size == np.prod(shape)}
    if not panels:
        raise InputError("the fit has nothing for each detector of this instrument")
    return plot_detectors(panels, acquisition)


def plot_corner(
    fit: Fit, names: Sequence[str] | None = None, truth: Mapping[str, float] | None = None
) -> Figure:
    """The 68% and 95% regions of each pair of shared, determined parameters, with the `truth`."""
    sizes = [estimate.value.size for estimate in fit.estimates.values()]
    places = {
        name: end - 1
        for (name, estimate), end in zip(fit.estimates.items(), np.cumsum(sizes), strict=True)
        if estimate.sigma.size == 1 and estimate.sigma > 0
    }
    names, truth = list(places if names is None else names), truth or {}
    if not names or set(names) - set(places):
        raise InputError(f"a corner plot takes shared, determined parameters: {list(places)}")
    figure = Figure(figsize=(1.5 * len(names) + 1.5,) * 2, layout="constrained")
    axes = figure.subplots(len(names), len(names), squeeze=False, sharex="col")
    spans = [fit[name].value + fit[name].sigma * np.linspace(-4, 4, 101) for name in names]
    circle = np.exp(1j * np.linspace(0, 2 * np.pi, 101))
    for (row, column), axis in np.ndenumerate(axes):
        across, up = names[column], names[row]
        if column > row:
            axis.set_axis_off()
            continue
        if column == row:
            axis.plot(spans[row], np.exp(-0.5 * np.linspace(-4, 4, 101) ** 2))
            axis.set_title(f"{fit[up].value:.5g}\n± {fit[up].sigma:.2g}", fontsize="small")
            axis.set(yticks=[], ylim=(0, 1.1))
        else:
            pair = [places[across], places[up]]
            x, y = covariance_root(fit.covariance[np.ix_(pair, pair)]) @ [circle.real, circle.imag]
            for radius in CONTOURS:
                axis.fill(
                    fit[across].value + radius * x, fit[up].value + radius * y, "C0", alpha=0.35
                )
            axis.set(ylim=spans[row][[0, -1]], ylabel=_label(fit, up))
            axis.yaxis.set_major_locator(MaxNLocator(3))
            if up in truth:
                axis.axhline(truth[up], color="C3", linewidth=0.8)
        if across in truth:
            axis.axvline(truth[across], color="C3", linewidth=0.8)
        axis.set(xlim=spans[column][[0, -1]], xlabel=_label(fit, across))
        axis.xaxis.set_major_locator(MaxNLocator(3))
        axis.ticklabel_format(axis="x" if column == row else "both", useOffset=False)
        axis.tick_params(labelsize="x-small", labelrotation=45)
        axis.label_outer()
    return figure


def plot_before_after(before: Maps, after: Maps, truth: Any = None, band: int = 0) -> Figure:
    """One map with the nominal and the fitted instrument, with a row for each Stokes parameter.

    The last columns are their errors if the `truth` is given, and otherwise their difference.
    """
    patch, first, second = before.patch[band] & after.patch[band], before.sky[band], after.sky[band]
    columns = {"before": first, "after": second}
    if truth is None:
        columns["before − after"] = first - second
    else:
        truth = np.reshape(truth, after.sky.shape)[band]
        columns |= {"error before": first - truth, "error after": second - truth}
    figure = Figure(figsize=(3 * len(columns) + 1.5, 2.9 * len(first)), layout="constrained")
    for stokes, row in enumerate(figure.subplots(len(first), len(columns), squeeze=False)):
        panels = [(title, sky[stokes]) for title, sky in columns.items()]
        for part in (slice(2), slice(2, None)):
            limit = max(np.quantile(np.abs(values[patch]), 0.99) for _, values in panels[part])
            for axis, (title, values) in zip(row[part], panels[part], strict=True):
                image = axis.imshow(project_patch(values, patch), COLOURS, vmin=-limit, vmax=limit)
                rms = np.sqrt(np.mean(values[patch] ** 2))
                axis.set(title=f"{'IQU'[stokes]} {title}: RMS {rms:.3g}", xticks=[], yticks=[])
            figure.colorbar(image, ax=row[part], label="µK", pad=0.02)
    return figure
