"""`single_pass` on a GPU, with one thread for each detector at each sample."""

from numba import cuda
from numpy.typing import NDArray

from operators.backends.cpu.single import polarised_response, turned

_polarised_response = cuda.jit(device=True)(polarised_response.py_func)  # type: ignore[attr-defined]
_turned = cuda.jit(device=True)(turned.py_func)  # type: ignore[attr-defined]


@cuda.jit
def cuda_pass(
    samples: NDArray,
    rows: tuple,
    read_gains: NDArray,
    write_gains: NDArray,
    sky: NDArray,
    sums: NDArray,
    timelines: NDArray,
) -> None:
    """`rows` holds the arrays of `Rows` but `mixing`. `sky` and `sums` are (layer, pixel, 3)."""
    pixels, shares, pole, plate, basis, weights, layers = rows
    detectors = read_gains.shape[1] if read_gains.size else write_gains.shape[1]
    thread: int = cuda.grid(1)  # type: ignore[call-arg]
    place, d = thread // detectors, thread % detectors
    if place >= len(samples):
        return
    t, peaks, value = samples[place], pixels.shape[2] // detectors, 0.0
    turns = pole[t, 0], pole[t, 1], pole[t, 2], plate[t, 0], plate[t, 1]
    for writing in range(2):
        gains = write_gains if writing else read_gains
        for band in range(len(layers) if gains.size else 0):
            for e in range(d * peaks, (d + 1) * peaks):
                q, u = _polarised_response(basis[band, :, e], weights[band, 1, e], turns, 1e-30)
                if shares.shape[2] > pixels.shape[2]:
                    q, u = _turned(q, u, shares[band, t, pixels.shape[2] + e])
                response, cell = (weights[band, 0, e] * 1.0, q, u), pixels[band, t, e]
                gain = gains[band, d] * (shares[band, t, e] if shares.size else 1)
                for stokes in range(3):
                    if writing:
                        where = layers[band], cell, stokes
                        cuda.atomic.add(sums, where, gain * response[stokes] * value)
                    else:
                        value += gain * response[stokes] * sky[layers[band], cell, stokes]
        if not write_gains.size:
            timelines[d, t] = value
            return
        if timelines.size and not writing:
            value = timelines[d % len(timelines), t] * (value if read_gains.size else 1)
