"""G = HᵀC⁻¹H for an isotropic response, which about the patch's centre is one block for each m."""

from functools import cached_property

import numpy as np
from ducc0 import sht
from ducc0.misc import GL_thetas, GL_weights
from numpy.typing import NDArray

from qubicml.memory import require_memory
from qubicml.spectra.isotropic import IsotropicResponse
from qubicml.spectra.response import Response

# Modes that lie where the depth is below this share of its peak are left out.
LEAST_DEPTH = 1e-3
# Sums over m that need only a few digits take values of m that grow by this factor.
M_GROWTH = 1.12
#: With B turned into iB, the blocks are real.
PHASES = np.array([1, 1j])


class PatchModes:
    """For each m, the combinations of E and B modes that lie on the patch, and A between them.

    They are the eigenvectors of √d, like Slepian's functions: some thousands in all.
    """

    def __init__(self, response: Response, isotropic: IsotropicResponse, mixing: NDArray) -> None:
        self.harmonics, self.fields, lmax = response.harmonics, mixing.shape[1], response.lmax
        x, y, z = isotropic.centre
        self._centre = np.arccos(z), np.arctan2(y, x)
        depths = np.array([part.depth for part in isotropic.parts])
        rings = np.flatnonzero(depths.max(0) > LEAST_DEPTH)
        areas, roots = GL_weights(lmax + 1, 1)[rings], np.sqrt(depths[:, rings])
        self.sky_fraction = areas @ depths[0, rings] / (4 * np.pi)
        needed = 8 * lmax * (2 * len(rings) * self.fields) ** 2
        require_memory(needed, "E and B are measured on a patch: lower scan.radius_deg")
        factors = np.r_[response.noise_factors, np.ones(len(response.external))]
        kernels = []
        for part, factor in zip(isotropic.parts, factors, strict=True):
            seen = response.windows[part.channels].T[..., None] * mixing[part.channels]
            kernels.append(np.tile(seen.mT @ part.kernel @ seen / factor, (2, 1, 1, 1)))

        functions = (
            _ring_functions(GL_thetas(lmax + 1)[rings], lmax) * np.sqrt(areas)[:, None, None]
        )
        #: For each m: where its coefficients lie; the modes as (EB × ℓ, mode); and A between them.
        self.places, self.modes, self.weights = list[slice](), list[NDArray](), list[NDArray]()
        for m in range(lmax + 1):
            start = m * (2 * lmax + 3 - m) // 2
            own = functions[..., start : start + lmax + 1 - m]
            rows = np.concatenate([own, own[:, ::-1]]).reshape(2 * len(rings), -1)
            scaled = rows * np.tile(np.sqrt(roots.max(0)), 2)[:, None]
            sizes, axes = np.linalg.eigh(scaled @ scaled.T)
            if not (kept := sizes > LEAST_DEPTH**0.5).any():
                break
            modes = scaled.T @ (axes[:, kept] / np.sqrt(sizes[kept]))
            on_rings = rows @ modes
            tapered = (rows.T @ (on_rings * np.tile(root, 2)[:, None]) for root in roots)
            self.places.append(slice(start, start + lmax + 1 - m))
            self.modes.append(modes)
            self.weights.append(sum(map(_between, tapered, (x[:, m:] for x in kernels))))  # type: ignore[arg-type]

    def to_centre(self, alm: NDArray) -> NDArray:
        """From Galactic coordinates to those whose pole is the patch's centre."""
        return self._rotated(alm, -self._centre[1], -self._centre[0], 0)

    def to_galactic(self, alm: NDArray) -> NDArray:
        return self._rotated(alm, 0, *self._centre)

    def _rotated(self, alm: NDArray, *angles: float) -> NDArray:
        rows = np.ascontiguousarray(alm).reshape(-1, alm.shape[-1])
        return sht.rotate_alm(rows, self.harmonics.lmax, *angles).reshape(alm.shape)

    def reduced(self, spectra: NDArray, m: int) -> NDArray:
        """Spectra (EB, ℓ, field, field), as a matrix between the modes of one m."""
        return _between(self.modes[m], spectra[:, m:])

    @cached_property
    def sampled(self) -> list[tuple[int, float]]:
        """Some m, each with the number of values from −ℓ to ℓ that it stands for."""
        every = np.arange(len(self.modes))
        count = int(np.log(len(every)) / np.log(M_GROWTH)) + 2
        some = np.unique(np.r_[0, np.geomspace(1, len(every), count).round() - 1].astype(int))
        shares = [np.interp(every, some, some == m) @ np.where(every, 2, 1) for m in some]
        return list(zip(some.tolist(), shares, strict=True))


class BlockFilter:
    """G̃ = (1 + Ã S)⁻¹ Ã on a_ℓm about the patch's centre, for the fields' `spectra` S."""

    def __init__(self, modes: PatchModes, spectra: NDArray) -> None:
        self.modes, self.blocks = modes, []
        for m, weights in enumerate(modes.weights):
            system = np.eye(len(weights)) + weights @ modes.reduced(spectra, m)
            block = np.linalg.solve(system, weights)
            self.blocks.append((block + block.T) / 2)

    def __call__(self, alm: NDArray) -> NDArray:
        """For (member, EB, field, coefficient)."""
        turned = (alm * PHASES[:, None, None]).transpose(2, 1, 3, 0)
        out, fields = np.zeros(turned.shape, complex), self.modes.fields
        for place, modes, block in zip(
            self.modes.places, self.modes.modes, self.blocks, strict=True
        ):
            own = np.ascontiguousarray(turned[:, :, place]).view(float)
            reduced = modes.T @ own.reshape(fields, len(modes), -1)
            reduced = (block @ reduced.reshape(len(block), -1)).reshape(reduced.shape)
            out[:, :, place] = (modes @ reduced).reshape(own.shape).view(complex)
        return out.transpose(3, 1, 0, 2) / PHASES[:, None, None]

    def _left(self, m: int) -> NDArray:
        """(field, EB × ℓ, field, mode): the block with its left side on the multipoles."""
        modes, fields = self.modes.modes[m], self.modes.fields
        left = modes @ self.blocks[m].reshape(fields, modes.shape[1], -1)
        return left.reshape(fields, len(modes), fields, -1)

    @cached_property
    def traces(self) -> NDArray:
        """(EB, ℓ, field, field): the sum of G̃'s diagonal over m."""
        fields = self.modes.fields
        total = np.zeros((2, self.modes.harmonics.lmax + 1, fields, fields))
        for m, modes in enumerate(self.modes.modes):
            diagonal = np.einsum("flgr,lr->lfg", self._left(m), modes)
            total[:, m:] += (2 if m else 1) * diagonal.reshape(2, -1, fields, fields)
        return total

    def coupling(self, binning: NDArray) -> NDArray:
        """(bin, i, j, ℓ′, k, l): Σ binning[bin, ℓ] G̃[iℓ, kℓ′] G̃*[jℓ, lℓ′] over ℓ and m.

        i, j, k and l run over the fields' E, and then over their B.
        """
        fields, count = self.modes.fields, binning.shape[1]
        size = 2 * fields
        total = np.zeros((len(binning), count, size**2, size**2))
        for m, share in self.modes.sampled:
            whole = (self._left(m) @ self.modes.modes[m].T).reshape((fields, 2, count - m) * 2)
            whole = whole.transpose(5, 2, 1, 0, 4, 3).reshape(count - m, count - m, -1)
            for own, row in zip(total, binning[:, m:], strict=True):
                if len(inside := np.flatnonzero(row)):
                    part = whole[:, inside] * np.sqrt(share * row[inside])[:, None]
                    own[m:] += part.mT @ part
        phases = np.outer(PHASES.conj(), PHASES).repeat(fields, 0).repeat(fields, 1).ravel()
        total *= np.outer(phases, phases.conj()).real
        return total.reshape(len(binning), count, *[size] * 4).transpose(0, 2, 4, 1, 3, 5)

    def fisher(self, derivatives: NDArray) -> NDArray:
        """½ Tr(G̃ ∂S G̃ ∂S), for each parameter's ∂S as (parameter, EB, ℓ, field, field)."""
        total = np.zeros((len(derivatives),) * 2)
        for m, share in self.modes.sampled:
            products = np.array([self.blocks[m] @ self.modes.reduced(x, m) for x in derivatives])
            total += share / 2 * np.einsum("pij,qji->pq", products, products)
        return total


def _between(modes: NDArray, spectra: NDArray) -> NDArray:
    """Uᵀ S U as (field × mode, field × mode), for U (EB × ℓ, mode) and S (EB, ℓ, field, field)."""
    fields = spectra.shape[-1]
    by_pair = spectra.reshape(-1, fields, fields).transpose(1, 2, 0)
    return (
        ((modes.T * by_pair[:, :, None]) @ modes)
        .swapaxes(1, 2)
        .reshape(fields * modes.shape[1], -1)
    )


def _ring_functions(colatitudes: NDArray, lmax: int) -> NDArray:
    """(ring, EB, coefficient): what each E and iB adds to Q on a ring; for iU they swap."""
    one = np.ones(1, np.uint64)
    ring = dict(lmax=lmax, spin=2, nphi=one, ringstart=0 * one, phi0=np.zeros(1), map=np.eye(2, 1))
    rows = [sht.adjoint_synthesis(theta=np.array([x]), **ring) for x in colatitudes]
    return (np.array(rows) * PHASES[:, None]).real
