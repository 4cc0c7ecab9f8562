"""Sums of squares of float32 values whose squares are too small for float32."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from operators.backends.cpu.threads import compiled


# Unlike the other kernels it must notice NaN, and may add in any order.
@partial(compiled, fastmath={"reassoc"})
def squares(rows: NDArray, values: NDArray, weights: NDArray, weighted: bool, out: NDArray) -> None:
    """out[row] = Σ values[row]², times `weights` if `weighted`."""
    for row in rows:
        total, own, mask = 0.0, values[row], weights[row]
        if weighted:
            for t in range(len(own)):
                total += np.float64(own[t]) ** 2 * mask[t]
        else:
            for t in range(len(own)):
                total += np.float64(own[t]) ** 2
        out[row] = total
