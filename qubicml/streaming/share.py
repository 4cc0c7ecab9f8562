"""One rank's share of a stored observation, and its terms in each sum over the samples."""

from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from inverses.graph import CoObservationGraph
from qubicml.data.noise import NoiseModel
from qubicml.data.observation import survey_samples
from qubicml.data.observation_file import StoredObservation
from qubicml.instrument.acquisition import Acquisition
from qubicml.streaming.spans import Span


def graph_of(acquisition: Acquisition, noise: NoiseModel, valid: Any = None) -> CoObservationGraph:
    inverse = acquisition.operator().inverse(weights=noise.weights(acquisition, valid))
    return cast(Any, inverse)["P"].graph


class Share:
    """Unless told to `keep` them all, it holds one span at a time, and finds its pixels anew at
    each pass. Only their merged runs are kept, while they fit in `room` bytes.

    Call `survey` and then `settle`. Skies are arrays on the pixels of the whole observation.
    """

    def __init__(
        self,
        stored: StoredObservation,
        noise: NoiseModel,
        spans: list[Span],
        keep: bool,
        room: float,
    ) -> None:
        self.stored, self.noise, self.spans, self.keep = stored, noise, spans, keep
        self.room = room
        self.kept_parts: dict[Span, Acquisition] = {}
        self.kept_graphs: dict[Span, CoObservationGraph] = {}
        self.packed_valid: dict[Span, NDArray] = {}

    def _part(self, span: Span) -> Acquisition:
        return self.kept_parts.get(span) or self.stored.acquisition.part(span.first, span.stop)

    def _first_look(self, span: Span) -> NDArray:
        """The pixels that a span sees."""
        part = self._part(span)
        size = 0 if self.keep else part.table.shrink()
        if size <= self.room and (self.keep or part.table.runs):
            self.kept_parts[span], self.room = part, self.room - size
        return part.table.pixels

    def survey(self) -> list[tuple[NDArray, NDArray, NDArray]]:
        """The pixels that it sees, and each detector's least and greatest reading."""
        pixels, ranges = np.zeros(0, int), []
        for span in self.spans:
            valid, *extremes = survey_samples(*self.stored.read(span.first, span.stop))
            if valid is not None and not valid.all():
                self.packed_valid[span] = np.packbits(valid, -1)
            pixels = np.union1d(pixels, self._first_look(span))
            ranges.append(extremes)
        return [(pixels, np.min(ranges, 0)[0], np.max(ranges, 0)[1])] if ranges else []

    def settle(self, pixels: NDArray, dead: NDArray) -> int:
        """Take the pixels seen and the dead detectors of the whole. Returns its valid samples."""
        self.dead, self.count = dead, len(pixels)
        self.position = np.zeros(12 * self.stored.acquisition.sky_space.nside**2, np.int32)
        self.position[pixels] = np.arange(len(pixels))
        masks = ((self._valid(span), span.stop - span.first) for span in self.spans)
        return sum(
            int(np.broadcast_to(True if x is None else x, (*dead.shape[:2], n)).sum())
            for x, n in masks
        )

    def _valid(self, span: Span) -> NDArray | None:
        valid = np.arange(span.first, span.stop) >= span.start
        if span in self.packed_valid:
            valid = valid & np.unpackbits(self.packed_valid[span], -1, len(valid)).view(bool)
        valid = valid & ~self.dead if self.dead.any() else valid
        return None if valid.all() else valid

    def _each(self, term: Callable[[CoObservationGraph, NDArray, Span], Any]) -> Iterator[Any]:
        """`term(graph, places of its pixels, span)`, with one graph alive at a time."""
        for span in self.spans:
            graph = self.kept_graphs.get(span) or graph_of(
                self._part(span), self.noise, self._valid(span)
            )
            graph.precision = self.stored.precision
            if self.keep:
                self.kept_graphs[span] = graph
            with torch.no_grad():
                result = term(graph, self.position[graph.space.pixel_numbers], span)
            if span in self.kept_parts and not self.keep:
                graph.table.shrink()
            del graph
            yield result

    def _on_pixels(self, term: Callable[..., torch.Tensor], axis: int = -1) -> Any:
        total: Any = 0
        for values, places in self._each(lambda *x: (term(*x).movedim(axis, -1).numpy(), x[1])):
            total = total if np.ndim(total) else np.zeros((*values.shape[:-1], self.count))
            total[..., places] += values
        return np.moveaxis(total, -1, axis) if np.ndim(total) else total

    def product(self, skies: NDArray) -> Any:
        return self._on_pixels(lambda graph, at, _: graph.product(torch.tensor(skies[..., at])))

    def hits(self) -> Any:
        return self._on_pixels(lambda graph, *_: graph.hits())

    def data_blocks(self) -> Any:
        return self._on_pixels(lambda graph, *_: graph.data_blocks, axis=1)

    def coarse_matrices(self, nodes: NDArray, shares: NDArray, rows: int) -> Any:
        count, samples = nodes.max() + 1, len(self.stored.acquisition.pointing)

        def term(graph: CoObservationGraph, at: NDArray, span: Span) -> NDArray:
            taps, within = (nodes[:, at], shares[:, at]), (span.first, samples)
            return graph.coarse_matrices(*taps, rows, count, within).numpy()

        return sum(self._each(term))

    def project_back(self) -> Any:
        """HᵀW d. Its dᵀW d is left for `power`."""
        self._power = 0.0

        def term(graph: CoObservationGraph, at: NDArray, span: Span) -> torch.Tensor:
            tod, valid = self.stored.read(span.first, span.stop)[0], self._valid(span)
            tod = tod if valid is None else np.where(valid, tod, 0)
            timelines = torch.from_numpy(tod).reshape(graph.weights.input_space.shape)
            projected, power = graph.project_back(timelines)
            self._power += float(power)
            return projected

        return self._on_pixels(term)

    def power(self) -> float:
        return self._power
