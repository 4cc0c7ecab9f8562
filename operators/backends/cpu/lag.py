"""The bolometer's first-order recursion and its transpose."""

from numpy.typing import NDArray

from operators.backends.cpu.threads import kernel


@kernel
def lag(
    rows: NDArray, source: NDArray, decay: NDArray, edges: NDArray, transposed: bool, out: NDArray
) -> None:
    """Filter the given rows of `source`, starting afresh at each of `edges`.

    Row r decays by decay[r % len(decay)] a sample. `edges` ends with the number of samples.
    """
    for row in rows:
        a = decay[row % len(decay)]
        for scan in range(len(edges) - 1):
            x, y = source[row, edges[scan] : edges[scan + 1]], out[row, edges[scan] :]
            if transposed:
                state = 0.0
                for t in range(len(x) - 1, 0, -1):
                    state = a * state + x[t]
                    y[t] = (1 - a) * state
                y[0] = a * state + x[0]
            else:
                state = float(x[0])
                for t in range(len(x)):
                    state = a * state + (1 - a) * x[t]
                    y[t] = state
