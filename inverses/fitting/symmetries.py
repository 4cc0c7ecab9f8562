"""Changes of a blind fit's sky that may undo a change of the parameters exactly.

A solve for the sky would find such a degeneracy only to its own accuracy, so these are tried first.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from inverses.fitting.chain import AlongTensor, parameters_of
from inverses.fitting.chunks import PerChunk
from inverses.fitting.layout import Layout
from inverses.fitting.model import Model
from inverses.solvers.normal import NormalEquations
from inverses.solvers.solver import ConjugateGradient
from inverses.solvers.stopping import Stopping
from inverses.solvers.terms import Chunks, Term
from operators.core.parameters import FitError
from operators.core.sequential import Sequential
from operators.instrument.regrouping import Embedding

# Each value ahead of P costs a solve, and a set of timelines that stays in memory.
MAX_AHEAD = 40
STOPPING = Stopping(tolerance=1e-6, max_passes=200)
# A scaling of I, a scaling of Q and U, and a turn of Q into U.
GENERATORS = [
    [[1, 0, 0], [0, 0, 0], [0, 0, 0]],
    [[0, 0, 0], [0, 1, 0], [0, 0, 1]],
    [[0, 0, 0], [0, 0, 1], [0, -1, 0]],
]


def ahead_of_projection(models: PerChunk[Model], layout: Layout) -> dict[str, int]:
    """The tensors of the layout that act on the sky, with their numbers of values."""

    def found(model: Model) -> Tensor:
        known, before = parameters_of(model.chain), model.term.before
        owners = (known[name] for name in layout.shapes)
        return torch.tensor([x.tensor is not None and any(map(x.is_in, before)) for x in owners])

    counts = models.sum(found, torch.zeros(len(layout.shapes), dtype=torch.int64))
    ahead = {name: x.size for (name, x), n in zip(layout.places.items(), counts, strict=True) if n}
    if sum(ahead.values()) > MAX_AHEAD:
        raise FitError(
            f"a blind fit takes at most {MAX_AHEAD} values ahead of P, and {' and '.join(ahead)} "
            f"bring {sum(ahead.values()):,}: give the sky"
        )
    return ahead


def symmetries(sky: Tensor, models: PerChunk[Model], ahead: dict[str, int]) -> Tensor:
    """Along a first axis: the `GENERATORS` on each map, then one for each value ahead of P."""
    maps, stokes = sky.reshape(-1, *sky.shape[-2:]), sky.shape[-2]
    generators = torch.tensor(GENERATORS, dtype=sky.dtype)[:stokes, :stokes, :stokes]
    own = torch.eye(len(maps), dtype=sky.dtype)
    turned = torch.einsum("km,gab,mbp->kgmap", own, generators, maps).reshape(-1, *sky.shape)
    return torch.stack([*turned, *_imitations(sky, models, ahead)]) if ahead else turned


def _imitations(sky: Tensor, models: PerChunk[Model], ahead: dict[str, int]) -> Iterator[Tensor]:
    """The δs that is nearest to C δs = (∂C/∂θ) s, where C s is what P reads."""

    def to_peaks(model: Model) -> Sequential:
        projection = model.term.projection
        read = Embedding(projection.input_space, projection.table.pixels).T
        return Sequential(*model.term.before, read)

    heads = models.map(to_peaks)
    equations = NormalEquations(Chunks(heads.map(Term).makers, models.processes))

    def derivative(name: str, change: Tensor, number: int) -> Tensor:
        head = heads.makers[number]()
        if name not in (known := parameters_of(head)):
            return torch.zeros(head.output_space.shape, dtype=sky.dtype)
        return AlongTensor(head, known[name], sky)(change)

    solver = ConjugateGradient(equations, stopping=STOPPING)
    for name, size in ahead.items():
        for change in torch.eye(size, dtype=sky.dtype):
            found = solver.solve(partial(derivative, name, change)).sky
            # In a size like the others', whatever the parameter's unit.
            yield found * (sky.norm() / found.norm() if found.any() else 0)
