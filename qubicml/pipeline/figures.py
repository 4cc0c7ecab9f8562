"""The figures of a run's report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.stats import norm

from qubicml.plots import COLOURS, draw_coordinates, project_patch
from qubicml.spectra.cmb_powers import SIX_SPECTRA, bb_between
from qubicml.spectra.estimator import FieldPowers
from qubicml.spectra.patch import Patch

METHOD_NAMES = {"none": "no cleaning", "ilc": "ILC", "parametric": "parametric fit"}


def map_grid(
    patch: Patch, maps: Any, rows: Sequence[str], columns: Sequence[str], unit: str = "µK"
) -> Figure:
    """Maps (row, column, pixel of the patch), with a colour scale for each row."""
    region = np.zeros(12 * patch.nside**2, bool)
    region[patch.pixels[patch.deep]] = True
    figure = Figure(figsize=(2.4 * len(columns) + 1, 2.35 * len(rows) + 0.3), layout="constrained")
    grid = figure.subplots(len(rows), len(columns), squeeze=False)
    for axes, name, values in zip(grid, rows, np.asarray(maps), strict=True):
        low, high = np.quantile(values[:, patch.deep], [0.005, 0.995])
        limit = max(-low, high)
        style: dict[str, Any] = dict(cmap=COLOURS.with_extremes(bad="w"), vmin=-limit, vmax=limit)
        if low >= 0:
            style = dict(cmap="viridis", vmin=low, vmax=high)
        for axis, sky in zip(axes, values, strict=True):
            whole = np.zeros(len(region))
            whole[patch.pixels] = sky
            image = axis.imshow(project_patch(whole, region), **style)
            draw_coordinates(axis, region, labels=axis is axes[0])
            axis.set(xticks=[], yticks=[], frame_on=False)
        axes[0].set_ylabel(name, fontsize="large")
        figure.colorbar(image, ax=axes, label=unit, shrink=0.85, pad=0.02)
    for axis, name in zip(grid[0], columns, strict=True):
        axis.set_title(name)
    return figure


def convergence(history: Sequence[float]) -> Figure:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axis = figure.subplots()
    axis.semilogy(history, ".-")
    axis.set(xlabel="pass over the samples", ylabel="relative residual")
    return figure


def spectra(result: dict[str, Any]) -> Figure:
    figure, ell = Figure(figsize=(12, 6), layout="constrained"), result["spectra"]["ell"]
    for axis, name in zip(figure.subplots(2, 3).flat, SIX_SPECTRA, strict=True):
        row: dict[str, NDArray] = {x: np.array(y) for x, y in result["spectra"][name].items()}
        axis.errorbar(ell, row["value"], row["sigma"], fmt="o", label="measured")
        axis.plot(ell, row["lensed"], "k", linewidth=1, label="theory, r = 0")
        if name == "BB":
            axis.plot(ell, row["lensed"] + 0.1 * row["tensor"], "C3--", label="r = 0.1")
            axis.legend()
        axis.set(title=name, xlabel="ℓ", ylabel="D$_ℓ$, µK²")
    return figure


def likelihood(result: dict[str, Any], true: float | None) -> Figure:
    fits = {"the likelihood": result["r"]}
    fits |= {METHOD_NAMES[name]: fit for name, fit in result["r_baselines"].items()}
    ends = [fit["value"] + side * 3.5 * fit["sigma"] for fit in fits.values() for side in (-1, 1)]
    r, figure = np.linspace(min(ends), max(ends), 300), Figure((7, 3.4), layout="constrained")
    axis = figure.subplots()
    for place, (name, fit) in enumerate(fits.items()):
        density = norm.pdf(r, fit["value"], fit["sigma"])
        axis.plot(r, density / density.max(), label=name, linewidth=1 if place else 2.5)
    if true is not None:
        axis.axvline(true, color="k", linestyle=":", label="simulated")
    axis.set(xlabel="r", ylabel="likelihood over its peak", ylim=(0, 1.05))
    figure.legend(loc="outside right upper")
    return figure


def band_spectra(
    powers: FieldPowers, values: Mapping[str, float], bands: Mapping[str, NDArray]
) -> Figure:
    """BB between each two bands, given as their weights on the fields, beside the fitted model."""
    model, names = replace(powers, values=powers.expected(values)), list(bands)
    figure = Figure(figsize=(2.8 * len(bands) + 1, 2 * len(bands) + 0.6), layout="constrained")
    grid = figure.subplots(len(bands), len(bands), squeeze=False, sharex=True)
    for (row, column), axis in np.ndenumerate(grid):
        if column > row:
            axis.set_axis_off()
            continue
        found, fitted = (
            bb_between(x, bands[names[row]], bands[names[column]]) for x in (powers, model)
        )
        axis.errorbar(found.ell, found.value, found.sigma, fmt=".")
        axis.plot(fitted.ell, fitted.value, "k", linewidth=1)
        axis.set_title(f"{names[column]} × {names[row]}", fontsize="medium")
    figure.supxlabel("ℓ")
    figure.supylabel("D$_ℓ$ of BB, µK²")
    return figure


def corner_plot(chain: Mapping[str, NDArray], true: Mapping[str, float]) -> Figure:
    """The regions that hold 68% and 95% of the draws."""
    from corner import corner

    return corner(
        np.column_stack([draws.ravel() for draws in chain.values()]),
        labels=[name.replace("_", " ") for name in chain],
        truths=[true.get(name) for name in chain],
        levels=(0.68, 0.95),
        smooth=1,
        plot_datapoints=False,
        quiet=True,
        fig=Figure(figsize=(1.9 * len(chain) + 1.5,) * 2),
    )
