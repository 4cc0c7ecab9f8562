"""The observations of a fit: what they have in common, and their chunks for the fitter."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from numpy.typing import NDArray
from torch import Tensor

from inverses.fitting.chain import as_chain
from inverses.fitting.chunks import Measured, PerChunk
from inverses.fitting.layout import Layout
from inverses.solvers.continuous import is_continuous
from operators.core.base import Operator
from operators.core.sequential import Sequential
from operators.instrument.regrouping import SubBands
from qubicml.data.chunk import Chunk
from qubicml.data.dataset import Dataset
from qubicml.data.member import Member, digest
from qubicml.data.simulation import nside_of, on_grid, sub_band_skies
from qubicml.errors import InputError
from qubicml.fitting.parameters import detectors_of
from qubicml.instrument.acquisition import Acquisition
from qubicml.mapmaking.equations import Chain

# Sampling periods that differ by less than this fraction count as one.
SAME_PERIOD = 0.01
# A sample is left out if the sky's holes hold more than this fraction of what it reads.
HOLE_FRACTION = 1e-6
NOISE_STREAM = 0xF17


class _Facts(NamedTuple):
    name: str
    period: float
    longest_tau: float
    detectors: str  # a digest of their places and grids

    @classmethod
    def of(cls, member: Member) -> "_Facts":
        acquisition = member.acquisition(0, member.samples if member.in_memory else 1)
        detectors = acquisition.instrument.hardware.detectors
        places = digest(np.c_[detectors.centres_m, detectors.grid].tobytes())
        tau = acquisition.constants["tau"].max()
        return cls(member.name, acquisition.pointing.period, tau, places)


class Campaign:
    """A dataset's forward model, which is the instrument's own unless a `chain` is given.

    `reference` is the chain whose parameters stand for all: that of the first observation with the
    highest sampling rate, since a fit measures τ against its period.
    """

    def __init__(self, dataset: Dataset, chain: Chain) -> None:
        if isinstance(chain, Operator) and len(dataset) > 1:
            raise InputError(
                "for several observations, give a function that builds each one's chain"
            )
        self.chain, self._facts = chain, dataset.ranks.map(_Facts.of, dataset.members)
        periods = np.array([facts.period for facts in self._facts])
        member = dataset.members[np.argmax(periods <= (1 + SAME_PERIOD) * periods.min())]
        self.acquisition = member.acquisition(0, 1 if chain is None else member.samples)
        self.reference = self.chain_of(self.acquisition)
        #: The longest τ for which the chunks of every observation are warmed up.
        self.warmed_for = min(facts.longest_tau for facts in self._facts)

    def chain_of(self, acquisition: Acquisition) -> Sequential:
        if self.chain is None:
            return acquisition.full_operator()
        chain = self.chain if isinstance(self.chain, Operator) else self.chain(acquisition)
        spaces = (
            acquisition.sky_basis.unknowns if acquisition.sky_basis else acquisition.sky_space,
            acquisition.timeline_space,
        )
        if not isinstance(chain, Operator) or (chain.input_space, chain.output_space) != spaces:
            raise InputError(f"the chain must be an operator from {spaces[0]} to {spaces[1]}")
        return as_chain(chain)

    @property
    def stranger(self) -> str | None:
        """The name of an observation whose detectors are not the first one's, if there is one."""
        return next((x.name for x in self._facts if x.detectors != self._facts[0].detectors), None)

    def for_each_detector(self, layout: Layout) -> list[str]:
        """The names of the parameters that have a value for each."""
        planes, detectors = detectors_of(self.reference)
        sizes = {name: places.size for name, places in layout.places.items()}
        return [name for name, size in sizes.items() if size > planes and size % detectors == 0]

    def require_same_detectors(self, layout: Layout) -> None:
        """If any parameter has a value for each."""
        if self.stranger and (names := self.for_each_detector(layout)):
            raise InputError(
                f"{names[0]} has a value for each detector, but {self.stranger} has other "
                f"detectors than {self._facts[0].name}"
            )

    def measured(self, dataset: Dataset, sky: "KnownSky | None") -> PerChunk[Measured]:
        """For the dataset that it was made for, or one derived from that."""
        makers = [partial(self._measured, chunk, sky) for chunk in dataset.chunks]
        return PerChunk(makers, dataset.resident, dataset.ranks if dataset.ranks.size > 1 else None)

    def _measured(self, chunk: Chunk, sky: "KnownSky | None") -> Measured:
        acquisition, noise, valid = chunk.acquisition, chunk.noise, chunk.valid
        chain, timelines, known = self.chain_of(acquisition), chunk.read().float(), None
        if sky:
            chain, known = sky.under(chain, acquisition)
        weights = chunk.weights(acquisition, valid)
        apart = _without_common_mode(chunk)
        own_weights = apart.weights(acquisition, valid) if apart else weights

        def draw_noise() -> Tensor:
            seed = [chunk.member, NOISE_STREAM, chunk.span.start]
            return torch.from_numpy(noise.draw(acquisition, seed)).reshape(timelines.shape)

        within, samples = (chunk.span.first, chunk.source.samples), weights.count_valid()
        return Measured(chain, timelines, weights, own_weights, samples, known, draw_noise, within)

    def clear_of(self, sky: "KnownSky", moving: bool) -> Callable[[Chunk], NDArray]:
        """A mask of the samples that read no hole in the sky, nor may come to if peaks move."""
        holes = sky.holes.copy()
        grid, fine = Healpix_Base(nside_of(holes), "RING"), self.acquisition.sub_band_space.nside
        for _ in range(moving + 2 * (fine > grid.nside())):  # interpolation reaches two pixels
            around = grid.neighbors(np.flatnonzero(holes))
            holes[around[around >= 0]] = True
        if fine > grid.nside():
            holes = holes[grid.vec2pix(Healpix_Base(fine, "RING").pix2vec(np.arange(12 * fine**2)))]

        def mask(chunk: Chunk) -> NDArray:
            acquisition = chunk.acquisition
            chain, _ = sky.under(self.chain_of(acquisition), acquisition)
            skies = torch.zeros(2, *chain.input_space.shape)
            skies[0, ..., 0, :], skies[1, ..., 0, :] = torch.from_numpy(holes), 1
            in_holes, in_all = chain(skies).abs().numpy().reshape(2, *chunk.tod_shape)
            return in_holes <= HOLE_FRACTION * in_all

        return mask


def _without_common_mode(chunk: Chunk) -> Chunk | None:
    """The chunk with each detector's own noise alone, or None if that is all that it has."""

    def apart(noise: Any) -> Any:
        return noise and replace(noise, common_knee=0 * noise.common_knee)

    scans = chunk.source.repairs or ()
    if not any(x and x.common_knee.any() for x in (chunk.noise, *(scan.noise for scan in scans))):
        return None
    repairs = tuple(replace(scan, noise=apart(scan.noise)) for scan in scans)
    return replace(chunk, source=replace(chunk.source, noise=apart(chunk.noise), repairs=repairs))


class KnownSky:
    """A sky as `observe` takes it, smoothed once for each set of sub-bands that sees it."""

    def __init__(self, sky: Any, presmoothed: bool, acquisition: Acquisition) -> None:
        self._given, self._presmoothed = sky, presmoothed
        self._seen: dict[bytes, tuple[Tensor, NDArray]] = {}
        #: A mask of the pixels that have no value.
        self.holes = self._seen_by(acquisition)[1]

    def _seen_by(self, acquisition: Acquisition) -> tuple[Tensor, NDArray]:
        instrument = acquisition.instrument
        key = np.c_[instrument.peak_fwhm(instrument.frequencies), acquisition.sub_band_mixing]
        if key.tobytes() not in self._seen:
            skies = sub_band_skies(acquisition, self._given, self._presmoothed)
            holes = np.isnan(skies).any((0, 1))
            self._seen[key.tobytes()] = torch.from_numpy(skies).float().nan_to_num_(), holes
        return self._seen[key.tobytes()]

    def under(self, chain: Sequential, acquisition: Acquisition) -> tuple[Sequential, Tensor]:
        """The chain and its input: each sub-band's own sky, unless an operator needs the maps."""
        skies = self._seen_by(acquisition)[0]
        if is_continuous(chain):
            chain, skies = chain["U":], torch.from_numpy(on_grid(acquisition, skies.numpy()))
        elif type(chain[0]) is SubBands and chain[0].output_space == acquisition.sub_band_space:
            chain = chain[1:]
        elif acquisition.sky_space.bands:
            skies = torch.tensordot(torch.from_numpy(acquisition.sub_band_shares).float(), skies, 1)
        return chain, skies.reshape(chain.input_space.shape)
