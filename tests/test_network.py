import itertools

import numpy as np
import pytest
import torch
from conftest import make_acquisition, random_sky, relative_error

import qubicml
from inverses.explicit import normal_matrix
from qubicml import Status
from qubicml.settings import SolverSettings


def converged(observation, sky):
    """PCG in float64, checked by its true residual.

    Pixels that are seen once or twice hold modes that no number of passes resolves. A prior of
    10 mK about the true sky stills those, and adds under 1e-4 to the weight of a patch's pixel.
    """
    acquisition, prior = observation.acquisition, qubicml.Prior(sky, 1e4)
    weights = observation.noise.weights(acquisition)
    equations = qubicml.MapEquations(acquisition.operator(), weights, prior, torch.float64)
    projected, _ = equations.back_project(observation.tod.reshape(weights.input_space.shape))
    solution = qubicml.pcg(equations, projected, qubicml.TwoLevel(equations), 1e-6, 2000)
    assert solution.status is Status.CONVERGED
    assert relative_error(equations(solution.sky), projected) < 1e-6
    return equations.embedding(solution.sky).numpy()


VARIANTS = {
    "default": {},
    "intensity": {"sky": {"stokes": "I"}},
    "bilinear": {"sky": {"projection": "bilinear"}},
    "two grids": {"instrument": {"grids": 2}},
    "one peak": {"instrument": {"kmax": 0}},
    "brightest peaks": {"instrument": {"kmax": 3, "peak_fraction": 0.99}},
    "co-polar": {"instrument": {"polarisation_basis": "copolar"}},
    "lagging": {"scan": {"period_s": 0.0064}},
    "repeated": {"scan": {"kind": "repeat"}},
    "sweeping": {"scan": {"kind": "sweep", "duration_h": 6, "period_s": 23}},
    "whole sky": {"sky": {"nside": 8}, "scan": {"radius_deg": 180}},
    "MB, flat": {"instrument": {"type": "MB", "sub_bands": 4, "maps": 2, "spectrum": "flat"}},
    "MB": {"instrument": {"type": "MB", "sub_bands": 4, "maps": 2}},
    "DB": {"instrument": {"config": "FI", "type": "DB", "sub_bands": 4, "maps": 4}, "every": 3},
    "DB, one map": {
        "instrument": {"config": "FI", "type": "DB", "sub_bands": 2, "maps": 1},
        "every": 3,
    },
    "UWB": {"instrument": {"config": "FI", "type": "UWB", "sub_bands": 4, "maps": 2}, "every": 3},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_the_default_gives_pcgs_map(name):
    acquisition = make_acquisition(**VARIANTS[name])
    sky = random_sky(acquisition)
    observation = qubicml.observe(acquisition, sky, presmoothed=True, seed=3)
    network = qubicml.Network(acquisition)
    maps = network.reconstruct(observation)
    assert maps.status is Status.CONVERGED
    assert network.count_parameters() < 40
    best = converged(observation, sky)
    noise = qubicml.rms_error(best, sky, maps.patch)
    assert (qubicml.rms_error(maps.sky, best, maps.patch) <= 0.3 * noise).all()


@pytest.mark.parametrize("stokes", range(3))
def test_a_sky_of_one_stokes_parameter_returns_with_its_sign_and_size(small, small_network, stokes):
    sky = np.zeros(small.sky_space.shape)
    sky[stokes] = 100
    maps = small_network.reconstruct(qubicml.observe(small, sky, noiseless=True, presmoothed=True))
    np.testing.assert_allclose(maps.sky[0][:, maps.patch[0]], sky[:, maps.patch[0]], atol=0.1)


def test_a_result_does_not_depend_on_what_was_solved_before(small, small_observation):
    other = qubicml.observe(small, 30 * random_sky(small, 1), presmoothed=True, seed=2)
    fresh, used = (qubicml.network_for(small_observation) for _ in range(2))
    used.reconstruct(other)
    assert torch.equal(used.solve(small_observation).sky, fresh.solve(small_observation).sky)


def test_a_filter_fitted_to_timelines_solves_them_as_quickly(small_observation):
    network = qubicml.network_for(small_observation)
    first = network.solve(small_observation)
    network["P"].fit(small_observation.tod)
    again = network.solve(small_observation)
    # A filter's last step, along M r, gains less than a conjugate one, by up to a pass.
    assert len(network.unmixing.coefficients) == again.passes <= first.passes + 1
    # Both stop within the noise, 0.1 σ from the converged map; they were measured 0.024 σ apart.
    maps, patch = network.reconstruct(small_observation), network.graph.patch[0].numpy()
    assert ((again.sky - first.sky).numpy() / maps.sigma[0][:, maps.pixels])[:, patch].std() < 0.05


def test_a_poor_filter_is_made_good_or_reported(small, small_observation):
    network = qubicml.Network(small)
    good = network.reconstruct(small_observation)
    network.unmixing.coefficients *= 0.5
    reweighted = network.reconstruct(small_observation)
    network.unmixing.coefficients.data = network.unmixing.coefficients[:2]
    continued = network.reconstruct(small_observation)
    # A wrong scale is mended by weighting the same terms afresh, which takes no pass.
    assert reweighted.passes == good.passes and continued.passes > 2
    for mended in (reweighted, continued):
        assert mended.status is Status.CONVERGED
        assert (np.abs(mended.sky - good.sky) < good.sigma)[0][:, good.patch[0]].all()
    network.solver = SolverSettings(max_passes=len(network.unmixing.coefficients) + 1)
    assert network.reconstruct(small_observation).status is Status.MAX_PASSES
    with pytest.raises(qubicml.ConvergenceError, match="limit on passes"):
        network(small_observation.tod)


def test_batches_zero_timelines_and_precision(small, small_network, small_observation):
    tod = small_observation.tod[0]
    batch = small_network(np.stack([tod, 0 * tod]))
    assert torch.equal(batch[0], small_network(tod))
    assert not batch[1].any()
    double = qubicml.Network(small, precision=torch.float64)(tod.astype(float))
    assert relative_error(batch[0], double) < 1e-3


def test_zero_noise_gives_uniform_weights_and_a_finite_map():
    acquisition = make_acquisition(noise={"detector_nep": 0, "photon": False})
    sky = random_sky(acquisition)
    for method in ("network", "pcg"):
        maps = qubicml.reconstruct(qubicml.observe(acquisition, sky, presmoothed=True), method)
        assert (qubicml.rms_error(maps.sky, sky, maps.patch) < 0.05).all()
        assert not maps.sigma[0][:, maps.patch[0]].any()


def test_pixels_seen_at_too_few_angles_are_marked(small_network, small_observation):
    maps, graph = small_network.reconstruct(small_observation), small_network.graph
    hits = np.bincount(graph.term.projection.table.index.ravel())
    marked = maps.inseparable[0][graph.term.projection.table.pixels]
    assert (hits < 3).any() and marked[hits < 3].all()
    assert not marked[hits > 1000].any()
    assert (maps.sky[0][:, maps.inseparable[0]] == qubicml.UNSEEN).all()
    assert (maps.sky[0][:, maps.coverage[0] == 0] == qubicml.UNSEEN).all()


def test_a_stare_with_a_fixed_plate_is_refused(small):
    stare = qubicml.Pointing.from_angles(azimuth=10, elevation=50, angle_hwp=0, time=np.arange(5.0))
    acquisition = qubicml.Acquisition(
        small.settings.replace(instrument={"kmax": 0}, sky={"nside": 512}), stare
    )
    with pytest.raises(qubicml.InputError, match="plate must turn"):
        qubicml.reconstruct(
            qubicml.Observation.from_timelines(acquisition, np.full(acquisition.tod_shape, 1e-18))
        )


def test_a_network_refuses_another_scan_or_sky(small_network):
    for changes, cause in [
        ({"scan": {"seed": 2}}, "scan"),
        ({"instrument": {"tau_s": 0.02}}, "instrument.tau_s"),
    ]:
        other = make_acquisition(**changes)
        with pytest.raises(qubicml.InputError, match=f"another {cause}"):
            small_network.reconstruct(qubicml.observe(other, random_sky(other), presmoothed=True))


def test_one_module_is_retrained_while_the_rest_stay_frozen():
    truth = make_acquisition(scan={"period_s": 0.0064, "pointings": 150}, sky={"nside": 8})
    wrong = qubicml.Acquisition(truth.settings.replace(instrument={"tau_s": 0.013}), truth.pointing)
    network, sky = qubicml.Network(wrong), random_sky(truth)
    before = network.unmixing.coefficients.clone()
    history = network.retrain("B", [(truth.operator()(sky), sky)], steps=8)
    assert network["B"].tau.item() == pytest.approx(0.01, rel=1e-3)
    assert min(history) < 1e-3 * history[0]
    assert torch.equal(network.unmixing.coefficients, before)
    assert not any(parameter.requires_grad for parameter in network.parameters())


def test_retraining_p_fits_its_filter(small, small_observation):
    network = qubicml.Network(small, train=False)
    network.retrain("P", [(small_observation, random_sky(small))])
    assert len(network.unmixing.coefficients) == network.solve(small_observation).passes > 2


def test_retraining_a_scaling_also_renews_the_noise_map():
    acquisition = make_acquisition(scan={"pointings": 150}, sky={"nside": 8})
    network, sky = qubicml.Network(acquisition), random_sky(acquisition)
    tod = 0.8 * acquisition.operator()(sky)
    before = network.reconstruct(tod)
    network.retrain("T", [(tod, sky)], steps=6)
    assert network.chain["T"].factor.item() == pytest.approx(0.8, rel=1e-3)
    ratio = network.reconstruct(tod).sigma / before.sigma
    np.testing.assert_allclose(ratio[0][:, before.patch[0]], 1 / 0.8, rtol=1e-2)


def test_gradients_pass_through_the_network(small, small_observation):
    network = qubicml.Network(small)
    tod = torch.tensor(small_observation.tod[0]).double().requires_grad_()
    probe = torch.tensor(random_sky(small, 1)) * torch.tensor(
        network.reconstruct(small_observation).patch
    )
    (network(tod) * probe).sum().backward()
    # H⁻¹H is the identity on the patch, so the gradient projects back to the probe.
    assert relative_error(small.operator().T(tod.grad) * (probe != 0), probe) < 1e-3
    network.unmixing.coefficients.requires_grad_()
    (network(tod.detach()) * probe).sum().backward()
    assert network.unmixing.coefficients.grad.abs().min() > 0


class TestGraph:
    @pytest.fixture(params=["default", "intensity", "bilinear", "MB", "MB, flat", "DB", "UWB"])
    def network(self, request):
        acquisition = make_acquisition(
            **VARIANTS[request.param] | {"every": 9, "scan": {"pointings": 60}}
        )
        valid = np.random.default_rng(0).random(acquisition.tod_shape) > 0.1
        return qubicml.Network(
            acquisition, "paper", valid=valid, train=False, precision=torch.float64
        )

    def test_the_explicit_graph_agrees_with_the_kernels(self, network):
        graph = network.graph
        matrix = normal_matrix(graph)
        sky = torch.randn(
            graph.space.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64
        )
        assert relative_error(graph(sky).flatten(), matrix @ sky.flatten().numpy()) < 1e-12
        nodes = graph.by_pixel(torch.arange(sky.numel()).reshape(sky.shape)).numpy()
        rows, columns = (
            x.ravel() for x in np.broadcast_arrays(nodes[..., None], nodes[..., None, :])
        )
        assert relative_error(graph.blocks.flatten(), matrix[rows, columns]) < 1e-5

    def test_chebconv_on_edges_agrees_with_chebconv_on_the_kernel(self, network):
        from torch_geometric.nn import ChebConv

        inverse = network.unmixing
        assert isinstance(inverse.convolution, ChebConv) and len(inverse.convolution.lins) == 4
        for order, layer in enumerate(inverse.convolution.lins):
            layer.weight.copy_(torch.tensor([[1.0], [-2.0]]) * (order + 1))
        tod = network.chain(random_sky(network.acquisition))
        matrix_free = network(tod)
        inverse.explicit = True
        assert relative_error(network(tod), matrix_free) < 1e-9


def test_the_papers_form_learns_on_skies_it_is_not_scored_on(small):
    examples = list(qubicml.simulated_examples(small, 1, seed=9))
    untrained, trained = (qubicml.Network(small, "paper", train=train) for train in (False, True))
    before, after = (network.reconstruct(examples[0][0]) for network in (untrained, trained))
    errors = [qubicml.rms_error(maps.sky, examples[0][1], maps.patch) for maps in (before, after)]
    assert (errors[1] < 0.7 * errors[0]).all()
    assert (after.status, after.passes, trained.count_parameters()) == (Status.UNCHECKED, 3, 9)


def test_a_batch_of_the_minimum_error_form_is_filtered_as_one_map_is():
    acquisition = make_acquisition(4, sky={"nside": 16})
    network = qubicml.Network(acquisition, "minimum-error")
    timelines = [tod for tod, _ in qubicml.simulated_examples(acquisition, 5, seed=3)]
    for tod, maps in zip(timelines, network.reconstruct_many(timelines), strict=True):
        assert relative_error(maps.sky_seen[:, 1:], network.reconstruct(tod).sky_seen[:, 1:]) < 1e-2


def test_transfer_functions(small, small_network):
    np.testing.assert_allclose(small_network.transfer.values, 1, atol=1e-3)
    halved = qubicml.measure_transfer(
        small_network.graph, lambda tod: small_network.solve(tod).sky / 2
    )
    np.testing.assert_allclose(halved.values, 0.5, atol=1e-3)
    t, e, b = qubicml.Network(small, "minimum-error").transfer.values
    np.testing.assert_allclose(t, 1, atol=1e-3)
    assert (e > 0).all() and (np.r_[e, b] < 0.9).all()


class TestPCG:
    def test_history_and_the_network_as_preconditioner(self, small, small_observation):
        small_network = qubicml.Network(small)
        # 1/(Hᵀ1) leaves modes in pixels that are seen once or twice, so its residual is still
        # 3.5e-4 after 1,000 passes. Stopped at 2e-3, the two maps may differ by half of σ.
        small_network.solver = SolverSettings(tolerance=2e-3)
        plain, helped = (
            qubicml.reconstruct(
                small_observation, "pcg", network=small_network, preconditioner=name
            )
            for name in ("coverage", "network")
        )
        assert plain.status is helped.status is Status.CONVERGED
        assert len(plain.history) == plain.passes + 1
        assert plain.history[0] == 1 and plain.history[-1] < 2e-3 <= plain.history[-2]
        assert helped.passes < plain.passes
        assert (np.abs(helped.sky - plain.sky) < 0.5 * plain.sigma)[0][:, plain.patch[0]].all()

    def test_the_network_as_preconditioner_reaches_qubicsofts_tolerance(
        self, small_network, small_observation
    ):
        plain, helped = (
            qubicml.reconstruct(small_observation, "pcg", network=small_network, preconditioner=x)
            for x in ("coverage", "network")
        )
        assert helped.status is Status.CONVERGED and helped.history[-1] < 1e-5 <= helped.history[-2]
        assert (np.abs(helped.sky - plain.sky) < 0.1 * plain.sigma)[0][:, plain.patch[0]].all()

    def test_an_iterate_that_went_astray_is_not_returned(self):
        sizes, calls = torch.linspace(1, 3, 50, dtype=torch.float64), itertools.count()
        wanted = torch.ones(50, dtype=torch.float64)

        def failing(x):
            return sizes * x if next(calls) < 8 else 1e-6 * x + (x.roll(1) - x.roll(-1))

        solution = qubicml.pcg(failing, sizes * wanted, tolerance=1e-12, max_passes=9)
        assert solution.astray and relative_error(solution.sky, wanted) < 1e-3

    def test_a_tolerance_beyond_float32_is_reported_and_the_map_is_good(
        self, small, small_observation
    ):
        chain, weights = small.operator(), small_observation.noise.weights(small)
        projected = (chain.T @ weights)(small_observation.tod[0])
        coverage = chain.T(torch.full(small.timeline_space.shape, 1e20))[0]
        jacobi = torch.where(coverage > 0, 1 / coverage, 0)
        solution = qubicml.pcg(chain.T @ weights @ chain, projected, jacobi.mul, 1e-12, 500)
        assert solution.failed and solution.sky.dtype == torch.float32
        assert np.isfinite(solution.history).all()
        # Those same modes hold the residual at 6e-4 after 500 passes, so the patch is judged too.
        assert relative_error((chain.T @ weights @ chain)(solution.sky), projected) < 1e-3
        good = qubicml.reconstruct(small_observation)
        assert (np.abs(solution.sky.numpy() - good.sky) < 0.5 * good.sigma)[0][
            :, good.patch[0]
        ].all()
