"""The paper's figures, for any cleaner of the whole sky."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from healpy import npix2nside, vec2pix
from healpy.projector import MollweideProj
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator
from numpy.typing import NDArray

from cmbclean.networks.regions import Regions
from cmbclean.posterior import Posterior, Spectrum
from cmbclean.training.trainer import Progress
from qubicml.plots import COLOURS

POWER_LABEL = "ℓ(ℓ + 1) C$_ℓ$/2π, µK²"


def _show_sky(axis: Axes, sky: NDArray, title: str, **style: Any) -> None:
    nside = npix2nside(len(sky))
    image = MollweideProj(xsize=600).projmap(sky, lambda *xyz: vec2pix(nside, *xyz))
    limit = np.nanquantile(np.abs(sky), 0.99)
    style = style or dict(cmap=COLOURS.with_extremes(bad="white"), vmin=-limit, vmax=limit)
    drawn = axis.imshow(np.ma.masked_invalid(image), origin="lower", **style)
    axis.set_title(title)
    axis.set_axis_off()
    bar = axis.figure.colorbar(drawn, ax=axis, location="bottom", shrink=0.7, pad=0.02, label="µK")
    bar.minorticks_off()
    bar.locator = LogLocator(subs=(1, 2, 5)) if "norm" in style else MaxNLocator(4)
    bar.formatter = FormatStrFormatter("%g")


def plot_regions(sky: NDArray, regions: Regions) -> Figure:
    """A RING map, and the flat images that it is cut into."""
    images = regions.cut(regions.pixels.new_tensor(np.arange(len(sky))))
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    axes = figure.subplot_mosaic(
        [["sky", str(number)] for number in range(len(images))], width_ratios=[2, 1]
    )
    _show_sky(axes["sky"], sky, "the sphere")
    for number, pixels in enumerate(images):
        axis = axes[str(number)]
        axis.imshow(sky[pixels.numpy()], COLOURS, clim=axes["sky"].images[0].get_clim())
        axis.set(xticks=[], yticks=[], ylabel=f"region {number + 1}")
    return figure


def plot_densities(posterior: Posterior, pixels: Any = None, truth: Any = None) -> Figure:
    """The density of some pixels over its peak. By default they run from least to most certain."""
    if posterior.grid is None or posterior.density is None:
        raise ValueError("this posterior was made without its densities")
    if pixels is None:
        ranked = np.argsort(-posterior.sigma)[: np.isfinite(posterior.sigma).sum()]
        pixels = ranked[np.geomspace(10, len(ranked) - 1, 6).astype(int)]
    figure = Figure(figsize=(2.2 * len(pixels), 2.9), layout="constrained")
    axes, modes = figure.subplots(1, len(pixels), sharey=True, squeeze=False)[0], posterior.best_fit
    for axis, pixel in zip(axes, pixels, strict=True):
        density = posterior.density[pixel]
        axis.plot(posterior.grid[pixel], density / density.max(), "k")
        axis.axvline(modes[pixel], color="C3", label="mode")
        if truth is not None:
            axis.axvline(truth[pixel], color="C0", linestyle=":", label="reference")
        axis.set(title=f"pixel {pixel}", xlabel="µK")
    axes[0].set_ylabel("density over its peak")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def plot_posterior(posterior: Posterior, truth: Any = None) -> Figure:
    """The mean, its standard deviation, the epistemic part of that, and any error from `truth`."""
    figure = Figure(figsize=(11, 7.4) if truth is not None else (15, 3.7), layout="constrained")
    axes = figure.subplots(*((1, 3) if truth is None else (2, 2))).ravel()
    _show_sky(axes[0], posterior.mean, "posterior mean")
    _show_sky(axes[1], posterior.sigma, "standard deviation", cmap="viridis", norm=LogNorm())
    _show_sky(axes[2], np.sqrt(posterior.epistemic), "its epistemic part", cmap="viridis")
    if truth is not None:
        error = posterior.mean - truth
        _show_sky(axes[3], error, f"mean − reference, RMS {np.nanstd(error):.1f} µK")
    return figure


def _spectrum_axes(difference: str) -> tuple[Figure, Axes, Axes]:
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    top.set_ylabel(POWER_LABEL)
    bottom.set(xlabel="ℓ", ylabel=difference)
    bottom.axhline(0, color="k", linewidth=0.5)
    return figure, top, bottom


def plot_spectrum(spectrum: Spectrum, truth: Any = None) -> Figure:
    """One sky's spectrum up to two thirds of its highest ℓ. `truth` is C_ℓ at the same ℓ."""
    shown = slice(2 * len(spectrum.ell) // 3)
    ell = spectrum.ell[shown]

    def scaled(values: NDArray) -> NDArray:
        return values[shown] * ell * (ell + 1) / (2 * np.pi)

    value, sigma, cosmic = map(scaled, (spectrum.value, spectrum.sigma, spectrum.cosmic_variance))
    theory = cosmic * np.sqrt(ell + 0.5)
    figure, top, bottom = _spectrum_axes("less the theory, µK²" if truth is None else "error, µK²")
    top.fill_between(ell, theory - cosmic, theory + cosmic, color="0.88")
    top.plot(ell, theory, color="0.4", label="theory, with cosmic variance")
    top.errorbar(ell, value, sigma, fmt=".", color="C4", label="cleaned")
    top.plot(ell, scaled(spectrum.wiener), "_", color="C2", label="Wiener filtered")
    top.plot(ell, scaled(spectrum.draws_mean), "|", color="C3", label="mean over the draws")
    if truth is None:
        bottom.fill_between(ell, -cosmic, cosmic, color="0.88")
        bottom.errorbar(ell, value - theory, sigma, fmt=".", color="C4")
    else:
        bottom.fill_between(ell, -sigma, sigma, color="C4", alpha=0.25)
        top.plot(ell, scaled(truth), "k", linewidth=0.8, label="reference")
        bottom.plot(ell, value - scaled(truth), ".", color="C4")
    top.legend()
    return figure


def plot_spectra(spectra: Sequence[Spectrum], truths: Any) -> Figure:
    """The mean and scatter of many skies' spectra, and their bias. `truths` is (sky, ℓ)."""
    shown = slice(2 * len(spectra[0].ell) // 3)
    ell = spectra[0].ell[shown]
    scale = ell * (ell + 1) / (2 * np.pi)
    found, true = np.array([x.value[shown] for x in spectra]) * scale, truths[:, shown] * scale
    mean, cosmic = true.mean(0), spectra[0].cosmic_variance[shown] * scale
    figure, top, bottom = _spectrum_axes("bias over cosmic variance")
    top.fill_between(ell, mean - cosmic, mean + cosmic, color="C2", alpha=0.2)
    top.plot(ell, mean, "C2", label="input, with cosmic variance")
    top.errorbar(ell, found.mean(0), found.std(0), fmt=".C3", lw=0.7, label="cleaned, with scatter")
    top.legend(title=f"{len(found)} skies")
    bias = (found - true) / cosmic
    bottom.errorbar(ell, bias.mean(0), bias.std(0) / np.sqrt(len(bias)), fmt=".C3", lw=0.7)
    return figure


def plot_training(progress: Progress) -> Figure:
    """The losses and the validation error after each epoch."""
    steps, training, loss, error = (
        [row[name] for row in progress.validations]
        for name in ("step", "training", "loss", "error")
    )
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(steps, training, label="training", marker=".")
    left.plot(steps, loss, label="validation", marker=".")
    left.set(xlabel="step", ylabel="−ELBO for each pixel")
    left.legend()
    right.plot(steps, error, "C1", marker=".")
    right.set(xlabel="step", ylabel="validation error, µK", ylim=(0, 1.1 * max(error)))
    return figure
