"""The faults in a fit's timelines, found from what the fitted instrument leaves of them.

Under the nominal instrument they could not be told from the errors that the fit is to measure.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from numpy.typing import NDArray

from inverses.fitting.chain import with_parameters
from inverses.fitting.model import Explained
from inverses.fitting.problem import Point
from operators.noise.white import WhiteWeights
from qubicml.data.chunk import Chunk
from qubicml.data.dataset import Dataset
from qubicml.data.repairs import Cause
from qubicml.data.scan_cleaning import Signals
from qubicml.fitting.campaign import Campaign, KnownSky
from qubicml.fitting.residuals import chi_squared_by_detector
from qubicml.mapmaking.cleaning import Explanation, in_rounds
from qubicml.mapmaking.evidence import any_detector_fails, is_unlike_noise
from qubicml.mapmaking.trial_skies import TrialSkies, known_signals

# A fit is taken to have followed the instrument, and not the faults, if it divides χ² by this or
# leaves a reduced χ² below it.
TRUSTED = 2.0

#: From a dataset and a vector, to the points where a rough fit starts and ends.
RoughFit = Callable[[Dataset, NDArray], tuple[Point, Point]]


def shows_faults(point: Point) -> bool:
    """Whether its residual is unlike the noise. Under MPI, call it on all ranks."""

    def suspect(chunk: Explained) -> int:
        weights = cast(WhiteWeights, chunk.measured.weights)
        fails = any_detector_fails(*chi_squared_by_detector(chunk))
        return int(fails or is_unlike_noise(weights, weights, chunk.residual.clone()))

    return bool(point.chunks.sum(suspect))


class FitCleaning:
    """Searches and rough fits take turns. `vector` is the latest that could be trusted."""

    def __init__(
        self,
        campaign: Campaign,
        sky: KnownSky | None,
        rough_fit: RoughFit,
        start: Point,
        end: Point,
    ) -> None:
        """`start` and `end` are those of a rough fit to the timelines as they came."""
        self._campaign, self._sky, self._rough_fit = campaign, sky, rough_fit
        self._layout, self._first = start.problem.layout, _trusted(start, end)
        self.vector = self._first.vector

    def cleaned(self, dataset: Dataset) -> Dataset:
        """With its repairs, and with its noise where that is None."""
        return in_rounds(dataset, self._explain)

    def _explain(self, dataset: Dataset) -> Explanation:
        if None in dataset.repairs:
            point = self._first
        else:
            point = _trusted(*self._rough_fit(self._with_uneven_gains(dataset), self.vector))
        self.vector, problem, sky = point.vector, point.problem, self._sky
        values = self._layout.by_name(self._layout.to_si(point.vector))
        skies = (
            None
            if sky
            else TrialSkies(
                point.equations, point.sky, self._campaign.acquisition, any(dataset.repairs)
            )
        )

        def signals(chunk: Chunk) -> Signals:
            acquisition = chunk.acquisition
            chain = self._campaign.chain_of(acquisition)
            if skies and problem.free_sky:
                observe = with_parameters(chain, values) @ problem.free_sky.embedding
                return skies.signals(observe, chunk)
            chain, known = cast(KnownSky, sky).under(chain, acquisition)
            whole = with_parameters(chain, values)(known)
            return known_signals(whole.numpy().reshape(chunk.tod_shape))

        return Explanation(signals, problem.freedom / problem.samples)

    def _with_uneven_gains(self, dataset: Dataset) -> Dataset:
        """With the detectors that were cut for their gain, if the fit can mend that."""
        each = self._campaign.for_each_detector(self._layout)
        if not any(self._layout.constants[name].is_factor for name in each):
            return dataset
        return dataset.with_repairs(
            [
                tuple(
                    replace(x, cuts=x.cuts[x.cuts["cause"] != Cause.MISCALIBRATED])
                    for x in scans or ()
                )
                for scans in dataset.repairs
            ]
        )


def _trusted(start: Point, end: Point) -> Point:
    return end if end.noise_level < max(start.noise_level / TRUSTED, TRUSTED) else start
