"""A as if the scan were the same at every azimuth about its centre: Σ √d(θ) K_ℓ √d(θ)."""

from typing import NamedTuple, Self

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
from ducc0.misc import GL_thetas, GL_weights
from numpy.typing import NDArray

from operators.core.harmonics import Harmonics
from operators.core.windows import pixel_window
from qubicml.spectra.response import Response

# The pairs of peaks that make K_ℓ, and the step in their separation.
MOST_PAIRS, STEP = 3e6, np.radians(0.02)
# The size of K_ℓ is measured at knots so far apart in ℓ.
KNOT_SPACING = 60


class Part(NamedTuple):
    """One focal plane or external map."""

    channels: slice
    depth: NDArray  # d on the Gauss–Legendre rings about the centre, with a peak of about one
    kernel: NDArray  # (ℓ, channel, channel): K_ℓ in 1/µK², without the channels' windows


class IsotropicResponse(NamedTuple):
    """It only preconditions the solves and steadies the traces: its errors bias nothing."""

    centre: NDArray  # a Galactic unit vector
    parts: list[Part]

    @classmethod
    def of(cls, response: Response) -> Self:
        """The peaks give the shape of K_ℓ, and one pass over the samples gives its size."""
        harmonics, count = response.harmonics, response.sub_bands // response.planes
        centre = response.depth.sum(0) ** 2 @ harmonics.directions
        centre /= np.linalg.norm(centre)
        probe = harmonics.white_alm(2, np.random.default_rng(0))
        maps = np.tile(harmonics.synthesise(probe), (1, response.sub_bands, 1, 1))
        images = response.by_plane(response.through_timelines(maps))[0]
        parts = []
        for plane, (depth, image) in enumerate(zip(response.depth, images, strict=True)):
            profile, on_pixels, _ = _profile(harmonics, depth, centre)
            root, channels = np.sqrt(on_pixels), slice(plane * count, (plane + 1) * count)
            kernel = _peak_kernel(response, channels, root)
            smooth = harmonics.filter(root * maps[0, 0], kernel.sum((1, 2))) * root
            found, expected = (
                harmonics.cross_spectra(probe, harmonics.analyse(x)).sum(0) * harmonics.modes
                for x in (image / harmonics.pixel_area, smooth)
            )
            ell = np.arange(harmonics.lmax + 1)
            knots = np.linspace(0, harmonics.lmax, 2 + harmonics.lmax // KNOT_SPACING)
            hats = (1 - np.abs(ell - knots[:, None]) / knots[1]).clip(0)
            size = (hats @ found / (hats @ expected)).clip(0) @ hats
            parts.append(Part(channels, profile, kernel * size[:, None, None]))
        for channel, term in enumerate(response.external, response.sub_bands):
            weights = term.weights.mean(0) / term.harmonics.pixel_area
            profile, _, peak = _profile(term.harmonics, weights, centre)
            kernel = np.full((harmonics.lmax + 1, 1, 1), peak)
            parts.append(Part(slice(channel, channel + 1), profile, kernel))
        return cls(centre, parts)

    def channel_weights(self) -> NDArray:
        """Each channel's share of the weight."""
        weights = np.concatenate([x.kernel.mean(0).sum(1) for x in self.parts])
        return weights / weights.sum()


def _profile(
    harmonics: Harmonics, depth: NDArray, centre: NDArray
) -> tuple[NDArray, NDArray, float]:
    """The mean of `depth` on each ring, and then at each pixel, both over its peak; that peak."""
    rings, areas = GL_thetas(harmonics.lmax + 1), GL_weights(harmonics.lmax + 1, 1)
    angles = np.arccos((harmonics.directions @ centre).clip(-1, 1))
    nearest = np.interp(angles, rings, np.arange(len(rings))).round().astype(int)
    # Counting the pixels keeps the narrow rings near the centre from being noisy.
    counts = np.bincount(nearest, minlength=len(rings))
    expected = areas / harmonics.pixel_area
    counts = np.where(counts > expected - 2 * np.sqrt(expected), counts, expected)
    sums, counts = (
        scipy.ndimage.gaussian_filter1d(x, 1.0)
        for x in (np.bincount(nearest, depth, len(rings)), counts)
    )
    profile = (sums / counts).clip(0)
    return profile / profile.max(), np.interp(angles, rings, profile / profile.max()), profile.max()


def _peak_kernel(response: Response, channels: slice, root_depth: NDArray) -> NDArray:
    """Σ w_p w_q cos 2ψ_pq J₀(ℓ θ_pq) between the sub-bands, over some detectors' pairs of peaks.

    θ is the angle between two peaks, and ψ that between their axes of polarisation.
    """
    model, harmonics = response.model, response.harmonics
    peaks, ell = model.instrument.peaks, np.arange(harmonics.lmax + 1)
    weights = (peaks.weight * model.acceptance[..., None])[channels]
    weights *= (model.sub_band_shares.sum(0)[channels] / weights.sum((1, 2)))[:, None, None]
    count, detectors, each = weights.shape
    some = np.random.default_rng(0).permutation(detectors)[
        : int(MOST_PAIRS / (count * each) ** 2) + 8
    ]
    weights = weights[:, some].swapaxes(0, 1).reshape(len(some), -1)
    directions = peaks.directions()[channels][:, some].swapaxes(0, 1).reshape(len(some), -1, 3)
    steps = (np.arccos((directions @ directions.mT).clip(-1, 1)) / STEP).round().astype(int)
    angles, owner = STEP * np.arange(steps.max() + 1), np.arange(count).repeat(each)
    places = steps * count**2 + owner[:, None] * count + owner
    axes = peaks.axes(model.settings.instrument.polarisation_basis)[channels][:, some]
    turns = np.arctan2(axes[..., 1], axes[..., 0]).swapaxes(0, 1).reshape(weights.shape)
    products = (
        weights[..., None] * weights[:, None] * np.cos(2 * (turns[..., None] - turns[:, None]))
    )
    pairs = np.bincount(places.ravel(), products.ravel(), len(angles) * count**2)

    # √d K √d joins two distant points less than K does, which is made up for here.
    power = harmonics.cross_spectra(harmonics.analyse(root_depth[None]))[0] * harmonics.modes
    waves = scipy.special.j0(np.outer(ell + 0.5, angles))
    overlap = (power @ waves / power.sum()).clip(0.3)
    # Peaks that read different pixels are each displaced to a pixel's centre.
    kept = pixel_window(harmonics.nside, harmonics.lmax)[:, None] ** 2
    together = np.exp(-4 * angles**2 / harmonics.pixel_area)
    waves = (together + (1 - together) * kept * waves) / overlap
    kernel = (waves @ pairs.reshape(len(angles), -1)).reshape(-1, count, count)
    sizes, axes = np.linalg.eigh(kernel)
    return axes * sizes.clip(1e-3 * sizes[:, -1:])[:, None] @ axes.mT
