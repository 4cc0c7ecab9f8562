"""The pointing matrix in the forms that the kernels take."""

from typing import NamedTuple

from numpy.typing import NDArray


class Rows(NamedTuple):
    """One focal plane's rows of the pointing matrix, in the form that the kernels expand.

    `basis` and `weights` are read in whole vectors, so a vector of zeros follows their entries.
    """

    pixels: NDArray  # (sub-band, sample, entry): the pixel's number among those seen
    #: (sub-band, sample, entry): bilinear weights; empty for the nearest pixel. If Q and U are
    #: transported, a sample's weights are followed by the tangent of half of each entry's turn.
    shares: NDArray
    pole: NDArray  # (sample, 3): the sky's north pole in the instrument's frame
    plate: NDArray  # (sample, 2): cos 4φ, sin 4φ
    basis: NDArray  # (sub-band, 6, entry): the two axes to which Q and U are referred
    weights: NDArray  # (sub-band, 2, entry): w_I, w_P
    mixing: NDArray  # (sub-band, map): each sub-band's sky as a sum of maps
    layers: NDArray  # (sub-band,): its number among the distinct rows of `mixing`
    #: As long as a detector has entries. A tuple unrolls their loops.
    peaks: tuple[int, ...] | NDArray


class Runs(NamedTuple):
    """The index of pixels without its repeats. An entry's runs in one block follow each other."""

    firsts: NDArray  # (sub-band, block, entry): the number of its first run
    lengths: NDArray  # (run,), in samples
    pixels: NDArray  # (run,)
