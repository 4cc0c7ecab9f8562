"""Equations, preconditioners and solvers on any chain; and the checks on a user's operators."""

import numpy as np
import pytest
import torch
from conftest import make_acquisition, random_sky, relative_error

import qubicml
from qubicml import Status


@pytest.fixture(scope="module")
def acquisition():
    return make_acquisition(4, sky={"nside": 16}, scan={"pointings": 400})


@pytest.fixture(scope="module")
def weights(acquisition):
    return qubicml.NoiseModel.of(acquisition).weights(acquisition)


def noisy(chain, sky, acquisition, seed=0):
    noise = qubicml.NoiseModel.of(acquisition).draw(acquisition, seed)
    return (chain(sky) + torch.from_numpy(noise).reshape(chain.output_space.shape)).float()


@pytest.mark.parametrize("name", ["Jacobi", "InverseCoverage", "BlockJacobi", "TwoLevel"])
@pytest.mark.parametrize("fitted", [False, True])
def test_each_solver_and_preconditioner_solves_the_dense_equations(name, fitted):
    acquisition = make_acquisition(30, sky={"nside": 4}, scan={"pointings": 150})
    chain, noise = acquisition.operator(), qubicml.NoiseModel.of(acquisition)
    equations = qubicml.MapEquations(chain, noise.weights(acquisition), qubicml.Prior(0, 100))
    tod = noisy(chain, random_sky(acquisition), acquisition).double()
    parts = equations, getattr(qubicml, name)(equations)
    stopping = qubicml.Stopping(tolerance=1e-9, noise_share=0)
    solver = qubicml.ConjugateGradient(*parts, stopping)
    solver = qubicml.Chebyshev.fit(*parts, tod, stopping) if fitted else solver
    solution = solver.solve(tod)

    rows = equations.observe.dense().numpy() / noise.sigma[0].repeat(150)[:, None]
    matrix = rows.T @ rows + 1e-4 * np.eye(rows.shape[1])
    expected = np.linalg.solve(matrix, rows.T @ (tod.numpy() / noise.sigma.T).ravel())
    assert solution.status is Status.CONVERGED
    assert relative_error(solution.sky.flatten(), expected) < 1e-6


class Offsets(qubicml.Operator):
    """G: one level for each detector, in units of 1e-18 W."""

    def forward(self, levels):
        return 1e-18 * levels.expand(*levels.shape[:-1], self.output_space.samples)


def test_a_sky_and_templates_are_solved_together_beside_another_survey(acquisition, weights):
    alone = qubicml.MapEquations(acquisition.operator(), weights)
    levels = qubicml.TimelineSpace(acquisition.tod_shape[1], 1, unit="aW")
    offsets, survey = Offsets(levels, weights.input_space), qubicml.Identity(alone.space)
    unknowns = qubicml.ProductSpace(alone.space, levels)
    nothing = 0 * alone.observe.T @ offsets
    model = qubicml.BlockColumn(
        qubicml.BlockRow(alone.observe, offsets), qubicml.BlockRow(survey, nothing)
    )
    both = qubicml.BlockDiagonal(weights, qubicml.Scaling(alone.space, 30.0**-2))
    sky = alone.embedding.adjoint(torch.from_numpy(random_sky(acquisition)))
    true = unknowns.join([sky, np.random.default_rng(0).normal(0, 50, levels.shape)])

    equations = qubicml.NormalEquations(model, both)
    solver = qubicml.ConjugateGradient(equations, qubicml.Jacobi(equations), qubicml.Stopping(1e-9))
    solution = solver.solve(model.output_space.split(model(true)))
    assert solution.status is Status.CONVERGED
    for found, wanted in zip(unknowns.split(solution.sky), unknowns.split(true), strict=True):
        assert relative_error(found, wanted) < 1e-4


class Dimming(qubicml.Operator):
    def forward(self, sky):
        return 0.1 * sky


class Uneven(qubicml.Operator):
    """Dims alternate pixels, and leaks I into Q."""

    def forward(self, sky):
        dimmed = sky * (0.1 + 0.9 * (torch.arange(sky.shape[-1]) % 2)).to(sky.dtype)
        return dimmed + 0.2 * dimmed.roll(1, -2) * torch.tensor([[0], [1], [0]])


class Shifting(qubicml.Operator):
    def forward(self, sky):
        return sky.roll(2, -1)


class Echoing(qubicml.Operator):
    def forward(self, sky):
        return sky + 0.05 * sky.roll(1, -1)


class Blurring(qubicml.Operator):
    def forward(self, sky):
        return 0.7 * sky + 0.3 * sky.roll(1, -1)


class Brightening(qubicml.Inverse):
    def forward(self, sky):
        return 10 * sky


class WrongButModest(qubicml.Inverse):
    exact = False

    def forward(self, sky):
        return 3 * sky


@pytest.mark.parametrize(
    ("kind", "inverse"),
    [
        (Dimming, Brightening),
        (Dimming, WrongButModest),
        (Uneven, None),
        (Shifting, None),
        (Echoing, None),
    ],
)
def test_an_operator_before_p_is_solved_with_it_and_enters_sigma(acquisition, kind, inverse):
    chain, sky = acquisition.operator() @ kind(acquisition.sky_space), random_sky(acquisition)
    choices = {kind.__name__: inverse} if inverse else {}
    network = qubicml.Network(acquisition, chain=chain, train=False, **choices)
    timelines = [noisy(chain, sky, acquisition, seed) for seed in range(8)]
    draws = list(network.reconstruct_many(timelines))
    assert all(maps.status is Status.CONVERGED for maps in draws)
    pulls = np.array([((maps.sky - sky) / maps.sigma)[0][:, maps.patch[0]] for maps in draws])
    np.testing.assert_allclose(np.sqrt(np.mean(pulls**2, (0, 2))), 1, atol=0.15)
    patch = draws[0].patch[0]
    assert relative_error(network(timelines[0])[:, patch], draws[0].sky[0][:, patch]) < 1e-4


def test_a_strong_blur_leaves_modes_open_until_a_prior_closes_them(acquisition):
    chain, sky = acquisition.operator() @ Blurring(acquisition.sky_space), random_sky(acquisition)
    widths = []
    for prior in None, qubicml.Prior(0, [[80], [2], [2]]):
        network = qubicml.Network(acquisition, chain=chain, prior=prior, train=False)
        maps = network.reconstruct(noisy(chain, sky, acquisition))
        widths.append(((maps.sky - sky) / maps.sigma)[0][:, maps.patch[0]].std())
    assert widths[0] < 1 and widths[1] == pytest.approx(1, abs=0.15)


def test_an_operator_inside_the_sub_bands_and_its_saved_network(tmp_path):
    bands = {"type": "MB", "sub_bands": 4, "maps": 2}
    acquisition = make_acquisition(2, instrument=bands, sky={"nside": 16}, noise={"years": 300})
    whole, sky = acquisition.operator(), random_sky(acquisition)
    chain = whole["U":] @ Dimming(acquisition.sub_band_space) @ whole["S"]
    network, tod = qubicml.Network(acquisition, chain=chain), noisy(chain, sky, acquisition)
    maps = network.reconstruct(tod)
    assert ((maps.sky - sky) / maps.sigma).swapaxes(1, 2)[maps.patch].std() == pytest.approx(
        1, 0.15
    )
    qubicml.save_network(tmp_path / "network.h5", network)
    again = qubicml.load_network(tmp_path / "network.h5", chain).reconstruct(tod)
    assert np.abs((again.sky - maps.sky) / maps.sigma).max() < 1e-3
    assert np.array_equal(again.sigma, maps.sigma) and not again.noise_passes


@pytest.mark.parametrize("before", [False, True])
def test_an_inverse_that_is_not_exact_as_it_claims_is_refused(acquisition, before):
    class Careless(qubicml.Inverse):
        def forward(self, values):
            return 9 * values

    chain = acquisition.operator()
    own = Dimming(chain.input_space if before else chain.output_space)
    with pytest.raises(ValueError, match="Careless is marked exact.*1.0e-01"):
        qubicml.Network(acquisition, chain=chain @ own if before else own @ chain, Dimming=Careless)
    with pytest.raises(ValueError, match="marked exact"):
        (Careless(own) @ own)(torch.ones(own.input_space.shape))


def test_a_poor_inverse_after_p_gives_a_map_that_does_not_fit(acquisition):
    chain, sky = (
        Dimming(acquisition.timeline_space) @ acquisition.operator(),
        random_sky(acquisition),
    )
    network = qubicml.Network(acquisition, chain=chain, Dimming=WrongButModest)
    assert network.reconstruct(noisy(chain, 100 * sky, acquisition)).status is Status.MISFIT


@pytest.mark.parametrize(
    "distort",
    [
        lambda x: x + 1e15 * x**2,
        lambda x: x + 1e-19,
        lambda x: 1e-17 * torch.tanh(x / 1e-17),
        lambda x: x.clamp(max=500),
        torch.abs,
    ],
)
def test_an_operator_that_is_not_linear_is_refused(acquisition, distort):
    class Distorting(qubicml.Operator):
        def forward(self, values):
            return distort(values)

    chain = acquisition.operator()
    for spoilt in Distorting(chain.output_space) @ chain, chain @ Distorting(chain.input_space):
        with pytest.raises(ValueError, match="Distorting is not linear"):
            qubicml.Network(acquisition, chain=spoilt)


def test_a_wrong_adjoint_is_refused(acquisition):
    class Lopsided(Blurring):
        def adjoint(self, values):
            return self.forward(values)

    with pytest.raises(ValueError, match="adjoint of Lopsided"):
        qubicml.NormalEquations(Lopsided(acquisition.timeline_space))
