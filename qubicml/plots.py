"""Figures of maps and of the focal plane."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ducc0.healpix import Healpix_Base
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.astrometry import turn_to

IMAGE_PIXELS, GRATICULE_POINTS = 320, 61
COLOURS = colormaps["RdBu_r"].with_extremes(bad="0.85")


def _directions(patch: NDArray, side: int) -> NDArray:
    """(row, column, xyz) of an image in equal-area projection about the `patch` of a RING map."""
    vectors = Healpix_Base(round((len(patch) / 12) ** 0.5), "RING").pix2vec(np.flatnonzero(patch))
    x, y, z = vectors.mean(0)
    rotation = turn_to(np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y))), 0)
    reach = 1.03 * np.sqrt(2 - 2 * (vectors @ rotation[2]).min())
    # North is up and east is left, as on the sky.
    south, west = np.mgrid[-reach : reach : side * 1j, -reach : reach : side * 1j]
    square = np.minimum(south**2 + west**2, 4)
    scale = np.sqrt(1 - square / 4)
    return np.dstack([scale * south, -scale * west, 1 - square / 2]) @ rotation


def project_patch(values: NDArray, patch: NDArray) -> NDArray:
    """An image of a RING map in equal-area projection about its `patch`, and NaN outside it."""
    grid = Healpix_Base(round((len(patch) / 12) ** 0.5), "RING")
    pixels = grid.vec2pix(_directions(patch, IMAGE_PIXELS))
    return np.where(patch[pixels], values[pixels], np.nan)


def draw_coordinates(axis: Axes, patch: NDArray, labels: bool = True) -> None:
    """Lines of longitude and latitude over an image from `project_patch`."""
    x, y, z = np.moveaxis(_directions(patch, GRATICULE_POINTS), -1, 0)
    places, middle = np.linspace(0, IMAGE_PIXELS - 1, GRATICULE_POINTS), GRATICULE_POINTS // 2
    longitude = np.degrees(np.arctan2(y, x))
    turned = (longitude - longitude[middle, middle] + 180) % 360 - 180
    # The mask hides the meridian at which the longitude jumps.
    longitude = np.ma.masked_where(np.abs(turned) > 150, turned + longitude[middle, middle])
    names = (lambda value: f"{value % 360:g}°"), (lambda value: f"{value:+g}°".replace("-", "−"))
    for angles, name in zip((longitude, np.degrees(np.arcsin(z.clip(-1, 1)))), names, strict=True):
        levels = MaxNLocator(5, steps=[1, 2, 3, 5, 10]).tick_values(angles.min(), angles.max())
        style: dict[str, Any] = dict(colors="k", linewidths=0.4, linestyles="dotted")
        lines = axis.contour(places, places, angles, levels, **style)
        if labels:
            axis.clabel(lines, fmt=name, fontsize="x-small")


def plot_detectors(
    panels: Mapping[str, NDArray], acquisition: Acquisition, centred: bool = True
) -> Figure:
    """Values (focal plane, detector) by their titles, with a row for each plane and grid.

    NaN is grey. The colours are `centred` on the median, or else span the values.
    """
    detectors, shape = acquisition.instrument.hardware.detectors, acquisition.tod_shape[:2]
    side, grids = 1e3 * detectors.area_m2**0.5, np.array(detectors.grid)
    corners = 1e3 * np.array(detectors.centres_m) - side / 2
    rows = [(plane, grid) for plane in range(shape[0]) for grid in np.unique(grids)]
    figure = Figure(figsize=(4.4 * len(panels), 3.7 * len(rows)), layout="constrained")
    axes = figure.subplots(len(rows), len(panels), squeeze=False)
    for row, (plane, grid) in zip(axes, rows, strict=True):
        for axis, (title, values) in zip(row, panels.items(), strict=True):
            shown = np.ma.masked_invalid(values[plane, grids == grid])
            squares = PatchCollection(
                [Rectangle(corner, side, side) for corner in corners[grids == grid]],
                array=shown,
                cmap=COLOURS if centred else colormaps["viridis"].with_extremes(bad="0.85"),
                norm=CenteredNorm(np.ma.median(shown) if shown.count() else 0) if centred else None,
                edgecolor="0.7",
                linewidth=0.3,
            )
            axis.add_collection(squares)
            axis.autoscale_view()
            where = f", plane {plane}, grid {grid}" if len(rows) > 1 else ""
            axis.set(title=title + where, xlabel="x (mm)", ylabel="y (mm)", aspect="equal")
            figure.colorbar(squares, ax=axis)
    return figure


def plot_comparison(truth: Any, estimates: Mapping[str, Any], patch: NDArray, name: str) -> Figure:
    """Input, reconstruction and residual in a row for each estimate of one RING map, in µK_CMB.

    `truth` may also be a mapping with one map for each row. All rows share their colour scales.
    """
    truths = truth if isinstance(truth, Mapping) else dict.fromkeys(estimates, truth)
    residuals = {
        label: np.asarray(estimate) - truths[label] for label, estimate in estimates.items()
    }
    errors = {
        label: np.sqrt(np.mean(residual[patch] ** 2)) for label, residual in residuals.items()
    }
    signal = np.quantile(np.abs([sky[patch] for sky in truths.values()]), 0.995)
    limits = signal, signal, 3 * np.median(list(errors.values()))
    figure = Figure(figsize=(10, 3.1 * len(estimates) + 1.2), layout="constrained")
    axes = figure.subplots(len(estimates), 3, squeeze=False)
    for row, (label, estimate) in zip(axes, estimates.items(), strict=True):
        titles = f"input {name}", f"reconstructed {name}", f"residual, RMS {errors[label]:.2f} µK"
        panels = truths[label], np.asarray(estimate), residuals[label]
        for axis, title, values, limit in zip(row, titles, panels, limits, strict=True):
            axis.imshow(project_patch(values, patch), cmap=COLOURS, vmin=-limit, vmax=limit)
            draw_coordinates(axis, patch, labels=axis is row[0])
            axis.set(title=title, xticks=[], yticks=[])
        row[0].set_ylabel(label, fontsize="large")
    for column in axes.T:
        figure.colorbar(column[0].images[0], ax=column, location="bottom", label="µK", pad=0.01)
    return figure
