"""The figures of an inspection."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from numpy.typing import NDArray

from qubicml.diagnosis.overview import Overview
from qubicml.mapmaking.maps import Maps
from qubicml.plots import COLOURS, plot_detectors, project_patch


def _median(values: NDArray, axis: Any) -> NDArray:
    """Of what is not NaN, and NaN if that is nothing."""
    return np.ma.median(np.ma.masked_invalid(values), axis).filled(np.nan)


def sky(overviews: Sequence[Overview], maps: Maps | None) -> Figure:
    """Where the telescope pointed; and the first map's coverage and intensity, north up."""
    figure = Figure(figsize=(12, 3.7), layout="constrained")
    axis, *others = figure.subplots(1, 3 if maps else 1, squeeze=False)[0]
    x, y, _ = overviews[0].track[:, 4:].mean(0)
    centre = np.degrees(np.arctan2(y, x)) % 360
    for overview in overviews:
        x, y, z = overview.track[:, 4:].T
        longitude = (np.degrees(np.arctan2(y, x)) - centre + 180) % 360 + centre - 180
        axis.plot(longitude, np.degrees(np.arcsin(z.clip(-1, 1))), ".", markersize=2)
    axis.set(title="line of sight", xlabel="Galactic longitude (°)", ylabel="latitude (°)")
    axis.invert_xaxis()
    if maps:
        patch, band = maps.patch[0], f"{maps.frequencies[0]:.0f} GHz"
        coverage, intensity = (project_patch(x, patch) for x in (maps.coverage[0], maps.sky[0, 0]))
        low, high = np.nanquantile(intensity, [0.005, 0.995])
        images = (
            others[0].imshow(coverage),
            others[1].imshow(intensity, cmap=COLOURS.with_extremes(bad="w"), vmin=low, vmax=high),
        )
        for axis, image, name, unit in zip(
            others, images, ("coverage", "I"), ("s", "µK"), strict=True
        ):
            axis.set(title=f"{name} at {band}", xticks=[], yticks=[], frame_on=False)
            figure.colorbar(image, ax=axis, label=unit)
    return figure


def angles(overview: Overview) -> Figure:
    figure = Figure(figsize=(12, 2.2), layout="constrained")
    names = "azimuth", "elevation", "half-wave plate"
    for axis, name, values in zip(figure.subplots(1, 3), names, overview.track.T[1:4], strict=True):
        axis.plot(overview.track[:, 0], values, ".", markersize=1.5)
        axis.set(title=f"{name} (°)", xlabel="sample")
    return figure


def timelines(overview: Overview, shown: dict[tuple[int, int], str]) -> Figure:
    """All detectors as an image, and below it those `shown`, by (focal plane, detector)."""
    figure = Figure(figsize=(12, 3.6 + 1.3 * len(shown)), layout="constrained")
    heights, samples = [3] + [1] * len(shown), overview.member.samples
    grid = figure.subplots(len(heights), 2, sharex=True, height_ratios=heights, squeeze=False)
    # One scale serves both sides: the usual size of a cleaned sample about its detector's level.
    offsets = {
        kind: ranges - _median(ranges, (-2, -1))[..., None, None]
        for kind, ranges in overview.ranges.items()
    }
    unit = float(_median(np.abs(offsets["cleaned"]).reshape(1, -1), 1)[0])
    unit = unit if unit > 0 else 1.0
    norm = SymLogNorm(4, linscale=3, vmin=-1e3, vmax=1e3)
    for (top, *axes), (kind, ranges) in zip(grid.T, overview.ranges.items(), strict=True):
        low, high = np.moveaxis(offsets[kind], -1, 0).reshape(2, -1, overview.bins) / unit
        furthest = np.where(high > -low, high, low)
        extent = 0, samples, len(furthest), 0
        image = top.imshow(furthest, COLOURS, norm, aspect="auto", extent=extent)
        top.set(title=kind, ylabel="detector" + ", plane after plane" * (len(ranges) > 1))
        numbers = np.linspace(0, samples, overview.bins, endpoint=False).repeat(2)
        for axis, (place, label) in zip(axes, shown.items(), strict=True):
            axis.set_title(label, loc="left", fontsize="medium", pad=2)
            if np.isnan(ranges[place]).all():
                axis.set(yticks=[], facecolor="0.93")
                axis.text(0.5, 0.5, "left out", ha="center", va="center", transform=axis.transAxes)
            else:
                axis.plot(numbers, 1e15 * ranges[place].ravel(), linewidth=0.5)
                axis.set_ylabel("fW")
    for axis in grid[-1]:
        axis.set_xlabel("sample")
    figure.colorbar(image, ax=grid[0], label="in units of the cleaned scatter", pad=0.01)
    return figure


def noise_spectra(overview: Overview) -> Figure:
    planes, frequencies = overview.member.tod_shape[0], overview.frequencies
    figure = Figure(figsize=(6 * planes + 2.5, 3.6), layout="constrained")
    filled, model = np.isfinite(frequencies), overview.model_spectra
    labels = {"as they came": "as they came", "cleaned": "cleaned, less the map"}
    for plane, axis in enumerate(np.ravel(figure.subplots(1, planes))):
        for kind, spectra in overview.spectra.items():
            power = spectra[plane][:, filled]
            # The mean of a few modes is skewed, so a median over detectors would lie low. The
            # loudest are left out instead.
            loudness = _median(power, 1)
            usual = power[loudness <= 10 * _median(loudness[None], 1)]
            mean = np.ma.masked_invalid(usual).mean(0) if len(usual) else np.nan * power[0]
            axis.plot(frequencies[filled], np.sqrt(mean), ".-", label=labels[kind])
        if model is not None:
            used = model[plane][overview.kept[plane] > 0][:, filled]
            mean = used.mean(0) if len(used) else np.nan * frequencies[filled]
            axis.plot(frequencies[filled], np.sqrt(mean), "k--", label="noise model")
        positive = any(np.any(np.ma.filled(line.get_ydata(), 0) > 0) for line in axis.lines)
        axis.set(xlabel="frequency (Hz)", ylabel="W/√Hz", title=f"plane {plane}" * (planes > 1))
        axis.set(**dict.fromkeys(["xscale", "yscale"], "log" if positive else "linear"))
    figure.legend(*axis.get_legend_handles_labels(), loc="outside right upper")
    return figure


def focal_plane(overview: Overview, chi_squared: NDArray | None) -> Figure:
    panels = {"white noise (aW/√Hz)": 1e18 * overview.white_level}
    panels |= {} if chi_squared is None else {"reduced χ²": chi_squared}
    panels["samples left out (%)"] = 100 * (1 - overview.kept / overview.member.samples)
    return plot_detectors(panels, overview.acquisition, centred=False)
