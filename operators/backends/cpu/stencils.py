"""Interpolating skies from their pixels to those pixels' children, and the transpose.

Both `skies` and `children` are (sky, stokes, pixel). Q + iU is turned by the phases `inward`, from
each source to the pixel, and `outward`, from there to each child.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from operators.backends.cpu.threads import kernel


@kernel
def _turned(q: Any, u: Any, phase: complex, sense: int) -> tuple:
    cos, sin = phase.real, phase.imag if sense > 0 else -phase.imag
    return q * cos - u * sin, u * cos + q * sin


@kernel
def _get(sky: NDArray, pixel: int, phase: complex, sense: int) -> tuple:
    """I, Q and U. A sky of I alone gives it three times."""
    last = len(sky) - 1
    q, u = _turned(sky[min(last, 1), pixel], sky[last, pixel], phase, sense)
    return sky[0, pixel], q, u


@kernel
def _add(sky: NDArray, pixel: int, phase: complex, sense: int, i: Any, q: Any, u: Any) -> None:
    sky[0, pixel] += i
    if len(sky) > 1:
        q, u = _turned(q, u, phase, sense)
        sky[1, pixel] += q
        sky[2, pixel] += u


@kernel
def spread_to_children(
    numbers: NDArray, stencils: Any, skies: NDArray, children: NDArray, near: NDArray
) -> None:
    """Add to the children of the skies with these `numbers`. `near` is scratch, (source, 3)."""
    sources, weights, inward, outward = stencils
    count, zero = weights.shape[1], near.dtype.type(0)
    for number in numbers:
        sky, out = skies[number], children[number]
        for p in range(len(sources)):
            for s in range(len(near)):
                near[s, 0], near[s, 1], near[s, 2] = _get(sky, sources[p, s], inward[p, s], 1)
            for c in range(count):
                i = q = u = zero
                for s in range(len(near)):
                    weight = weights[p, c, s]
                    i, q, u = (
                        i + weight * near[s, 0],
                        q + weight * near[s, 1],
                        u + weight * near[s, 2],
                    )
                _add(out, np.uint64(p * count + c), outward[p, c], 1, i, q, u)


@kernel
def gather_from_children(
    numbers: NDArray, stencils: Any, skies: NDArray, children: NDArray, own: NDArray
) -> None:
    """The transpose, which adds to the skies. `own` is scratch, (child, 3)."""
    sources, weights, inward, outward = stencils
    count, zero = weights.shape[1], own.dtype.type(0)
    for number in numbers:
        sky, fine = skies[number], children[number]
        for p in range(len(sources)):
            for c in range(count):
                child = np.uint64(p * count + c)
                own[c, 0], own[c, 1], own[c, 2] = _get(fine, child, outward[p, c], -1)
            for s in range(sources.shape[1]):
                i = q = u = zero
                for c in range(count):
                    weight = weights[p, c, s]
                    i, q, u = i + weight * own[c, 0], q + weight * own[c, 1], u + weight * own[c, 2]
                _add(sky, sources[p, s], inward[p, s], -1, i, q, u)
