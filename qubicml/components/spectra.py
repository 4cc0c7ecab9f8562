"""What each channel sees of each component, as a function of the parameters that are fitted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from qubicml.components.beams import Beams
from qubicml.components.model import PIVOT_GHZ, SkyComponents
from qubicml.data.external import ExternalMap
from qubicml.errors import InputError
from qubicml.instrument.bands import SubBand
from qubicml.sky.emission import CO_LINE_GHZ, co_line, relative_emission

#: The widths of the Gaussian priors, which only hold what the data leave free.
PRIOR_WIDTHS = {"beta": 1.0, "temperature": 4.0, "spectrum": 0.3, "gains": 0.3, "beams": 1.0}
INDEX_SCATTER = 0.3  # the prior on a coarse pixel's index, about the mean of all
COLDEST_K = 3.0
MOST_PARAMETERS = 600


class Channel(NamedTuple):
    """A bandpass: its weights on a sky in µK_CMB at some frequencies, and per GHz at CO's line."""

    frequencies_ghz: NDArray
    weights: NDArray
    at_line: float

    @classmethod
    def of_sub_band(cls, sub_band: SubBand) -> "Channel":
        low, high = sub_band.edges
        at_line = (low <= CO_LINE_GHZ < high) / sub_band.width
        return cls(np.array([sub_band.frequency]), np.ones(1), at_line)

    @classmethod
    def of_external(cls, external: ExternalMap) -> "Channel":
        return cls(external.frequencies_ghz, external.weights, external.weight_per_ghz(CO_LINE_GHZ))


def laws(model: SkyComponents, channels: Sequence[Channel], values: dict[str, NDArray]) -> NDArray:
    """(region, channel, component), with the `values` in place of the model's own."""
    frequencies = np.concatenate([channel.frequencies_ghz for channel in channels])
    bandpasses = block_diag(*(channel.weights for channel in channels))

    def value(name: str) -> NDArray:
        return values.get(name, getattr(model, name))

    def column(name: str) -> NDArray:
        if name == "cmb":
            return np.ones((len(channels), 1))
        if name == "co":
            return np.array([[co_line() * channel.at_line] for channel in channels])
        temperature = np.maximum(value("temperature_dust"), COLDEST_K) if name == "dust" else None
        index = value(f"beta_{name}")
        return bandpasses @ relative_emission(frequencies, PIVOT_GHZ, index, temperature)

    return np.stack(np.broadcast_arrays(*map(column, model.components))).T.copy()


def require_separable(model: SkyComponents, sub_bands: Sequence[SubBand]) -> NDArray:
    """The sub-bands' mixing (sub-band, component), if it tells the components apart."""
    mixing = laws(model, [Channel.of_sub_band(x) for x in sub_bands], {})[0]
    if not mixing.any(0).all():
        raise InputError(f"no sub-band of these timelines holds the CO line at {CO_LINE_GHZ} GHz")
    if np.linalg.matrix_rank(mixing) < len(model.components):
        raise InputError(
            f"the timelines' model has {len(sub_bands)} sub-band(s), which cannot tell "
            f"{', '.join(model.components)} apart: it needs a higher instrument.sub_bands"
        )
    return mixing


class ChannelSpectra:
    """The mixing matrix as a function of a vector, which has a unit Gaussian as its prior.

    Args:
        channels: the sub-bands, which fall equally on the focal `planes`, then the external maps.
        weights: of each channel in a typical pixel.
        regions: the number of coarse pixels on which indices vary.
        strength: of the `beams`, or None if it is fitted.
    """

    def __init__(
        self,
        model: SkyComponents,
        channels: Sequence[Channel],
        sub_bands: int,
        planes: int,
        weights: NDArray,
        regions: int,
        beams: Beams,
        strength: float | None,
    ) -> None:
        self.model, self.channels, self.weights, self.beams = model, channels, weights, beams
        self.sub_bands, self.planes, self.regions, self.strength = (
            sub_bands,
            planes,
            regions,
            strength,
        )
        bins = model.bins or sub_bands
        if sub_bands % bins:
            raise InputError(f"{bins} bins cannot share {sub_bands} sub-bands equally")
        #: The mean of each fitted parameter's prior.
        self.starts: dict[str, NDArray] = {}
        roots = [np.zeros((0, 0))]
        for name in (*model.fit, *["beams"] * (strength is None)):
            kind = name.partition("_")[0]
            # With no external map to calibrate against, the first focal plane sets the scale.
            gains = planes - (len(channels) == sub_bands)
            count = {"beta": regions, "spectrum": bins, "gains": gains, "offsets": 0}.get(kind, 1)
            if count:
                start = getattr(model, name) if kind in ("beta", "temperature") else 1.0
                self.starts[name] = np.full(count, start)
                roots.append(PRIOR_WIDTHS[kind] * np.eye(count))
            if kind == "beta" and regions > 1:
                common = np.hypot(INDEX_SCATTER, PRIOR_WIDTHS[kind] * regions**0.5) - INDEX_SCATTER
                roots[-1] = INDEX_SCATTER * np.eye(regions) + common / regions
        #: The symmetric square root of the prior's covariance.
        self.root = block_diag(*roots)
        self.count = sum(map(len, self.starts.values()))
        if self.count > MOST_PARAMETERS:
            raise InputError(
                f"{self.count} parameters are more than the {MOST_PARAMETERS} that can be fitted: "
                "lower index_nside"
            )

    def by_name(self, entries: NDArray) -> dict[str, NDArray]:
        """An array with a first axis over the parameters, cut up by their names."""
        edges = np.cumsum([len(start) for start in self.starts.values()], dtype=int)
        return dict(zip(self.starts, np.split(entries, edges), strict=False))

    def values(self, vector: NDArray) -> dict[str, NDArray]:
        return {name: self.starts[name] + x for name, x in self.by_name(self.root @ vector).items()}

    def plane_gains(self, values: dict[str, NDArray]) -> NDArray:
        return np.r_[np.ones(self.planes), values.get("gains", [])][-self.planes :]

    def strength_at(self, values: dict[str, NDArray]) -> float:
        return float(values["beams"][0]) if self.strength is None else self.strength

    def matrix(self, vector: NDArray) -> NDArray:
        """(region, channel, mode of the beams, component)."""
        values = self.values(vector)
        matrix = laws(self.model, self.channels, values)
        own = matrix[:, : self.sub_bands]
        for place, name in enumerate(self.model.components):
            factors = values.get(f"spectrum_{name}", np.ones(1))
            own[..., place] *= factors.repeat(self.sub_bands // len(factors))
        own *= self.plane_gains(values).repeat(self.sub_bands // self.planes)[:, None]
        return matrix[:, :, None] * self.beams.shares(self.strength_at(values))[..., None]
