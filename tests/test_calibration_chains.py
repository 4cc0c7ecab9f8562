"""The parameters of any operator are fitted as the instrument's are."""

import runpy

import numpy as np
import pytest
import torch
from conftest import ROOT, random_sky, relative_error
from test_calibration import assert_recovers, assert_undetermined, miscalibrated, tiny
from test_operators import OPERATORS

import qubicml
from inverses.fitting.chain import with_parameters
from inverses.fitting.jacobian import Jacobian
from qubicml.fitting.parameters import layout_for
from qubicml.instrument.constants import instrument_constant

EXAMPLE = str(ROOT / "examples" / "fit_own_operator.py")
Echo = runpy.run_path(EXAMPLE)["Echo"]


class Crosstalk(qubicml.Operator):
    """Each detector picks up a share of the one before it."""

    def __init__(self, space, share):
        super().__init__(space)
        self.crosstalk = torch.nn.Parameter(torch.tensor(share))

    def forward(self, tod):
        return tod + (self.crosstalk[..., None] * tod).roll(1, dims=-2)


class Leak(qubicml.Operator):
    """Q picks up a fraction of I, before P."""

    def __init__(self, space, leak=0.0):
        super().__init__(space)
        self.leak = torch.nn.Parameter(torch.tensor(leak))

    def forward(self, sky):
        i, q, u = sky.unbind(-2)
        return torch.stack([i, q + self.leak * i, u], dim=-2)


def echoing(acquisition, share=0.0):
    return Echo(acquisition.timeline_space, share) @ acquisition.operator()


def observed(nominal, true, sky, seed=1):
    tod = true(sky).detach().numpy() + qubicml.NoiseModel.of(nominal).draw(nominal, seed)
    return qubicml.Observation.from_timelines(nominal, tod)


@pytest.fixture(scope="module")
def nominal():
    return tiny()


@pytest.fixture(scope="module")
def sky(nominal):
    return random_sky(nominal)


@pytest.fixture(scope="module")
def echoed(nominal, sky):
    return observed(nominal, echoing(nominal.with_constants(tau=0.013), 0.05), sky)


@pytest.mark.parametrize("name", OPERATORS)
def test_each_listed_operators_derivatives(name):
    for parameter, error in qubicml.derivative_test(OPERATORS[name][0]()).items():
        # A bilinear table holds its weights in float32, whose rounding the difference magnifies.
        constant = instrument_constant(parameter)
        assert error < (0.05 if constant and constant.moves_peaks else 1e-6), parameter


def test_a_written_derivative_is_used_and_checked(nominal):
    class Written(Echo):
        delay = 5

        def derivative(self, name, tod, change):
            return change * tod.roll(self.delay, dims=-1)

    echo = Written(nominal.timeline_space, 0.1)
    assert qubicml.derivative_test(echo)["share"] < 1e-6
    echo.delay = 4
    assert qubicml.derivative_test(echo)["share"] > 1


@pytest.mark.slow
def test_the_example(capsys):
    names = runpy.run_path(EXAMPLE, run_name="__main__")
    assert_recovers(names["fit"], {"share": 0.05, "tau": 0.013})
    before, after = (float(x.split()[-4]) for x in capsys.readouterr().out.splitlines()[-2:])
    assert after < before / 5
    assert names["chain"]["Echo"].share == 0 and names["chain"]["B"].tau == 0.01


def test_blind_through_a_file_and_into_the_maps(nominal, sky, echoed, tmp_path):
    chain = echoing(nominal)
    fit = qubicml.calibrate(echoed, ["share", "tau"], chain=chain)
    assert_recovers(fit, {"share": 0.05, "tau": 0.013})
    qubicml.write_fit(tmp_path / "fit.json", fit)
    fit = qubicml.read_fit(tmp_path / "fit.json")
    with pytest.raises(qubicml.InputError, match="'share' is not .* to its chain"):
        fit.apply(echoed)

    # The propagation is of the signal, so it is compared on timelines with no noise.
    fitted = fit.apply(chain)
    echoed = qubicml.Observation.from_timelines(nominal, fitted(sky).detach().numpy())
    errors = qubicml.MapErrors(fit, echoed, chain=chain)
    shifted = with_parameters(fitted, {"share": fit["share"].value + fit["share"].sigma})
    exact = qubicml.Settings(solver={"noise_share": 0}).solver
    first, second = (
        qubicml.MapMaker(echoed, chain=x, solver=exact).reconstruct().sky for x in (fitted, shifted)
    )
    patch = errors.maps.patch[0]
    assert (
        relative_error(errors.budget["share"][..., patch], abs(first - second)[..., patch]) < 0.05
    )
    with pytest.raises(qubicml.InputError, match="made for another tau"):
        qubicml.MapErrors(fit, echoed, qubicml.MapMaker(echoed, chain=chain), errors.maps)


def test_before_p(nominal, sky):
    def leaking(leak):
        return nominal.operator() @ Leak(nominal.sky_space, leak)

    observation = observed(nominal, leaking(0.02), sky)
    fit = qubicml.calibrate(
        observation, ["leak", "gain"], sky, chain=leaking(0.0), presmoothed=True
    )
    assert_recovers(fit, {"leak": 0.02, "gain": 1})
    blind = qubicml.calibrate(observation, ["leak", "tau"], chain=leaking(0.0))
    assert_undetermined(blind, ["leak"], "the sky can make up for")

    # Another observation, whose chain turns the leak round, tells it from the sky.
    other = tiny(scan={"period_s": 0.0064, "pointings": 500})

    def opposed(acquisition):
        flip = [[1.0], [1.0 if len(acquisition.pointing) == 600 else -1.0], [1.0]]
        turn = qubicml.Scaling(acquisition.sky_space, flip)
        return acquisition.operator() @ turn @ Leak(acquisition.sky_space) @ turn

    both = [
        observation,
        observed(other, with_parameters(opposed(other), {"leak": np.array(0.02)}), sky, 2),
    ]
    assert_recovers(qubicml.calibrate(both, "leak", chain=opposed), {"leak": 0.02})


def test_a_factor_of_ones_own_is_degenerate_with_the_gain(nominal, sky):
    factor = qubicml.Scaling(nominal.sky_space, torch.nn.Parameter(torch.tensor(1.0)))
    observation, chain = miscalibrated(nominal)[0], nominal.operator() @ factor
    fit = qubicml.calibrate(observation, ["factor", "gain"], sky, chain=chain, presmoothed=True)
    assert_undetermined(fit, ["factor", "gain"], "undone by the others")


def test_the_jacobian_where_detectors_are_mixed(nominal, sky):
    chain = Crosstalk(nominal.timeline_space, np.linspace(0.1, 0.3, 16)) @ nominal.operator()
    layout = layout_for(chain, ["crosstalk", "tau:detector", "gain:detector", "plate_angle"])
    given = torch.from_numpy(sky)

    def timelines(vector):
        return with_parameters(chain, layout.by_name(layout.to_si(vector)))(given)

    with torch.no_grad():
        steps = 1e-5 * np.eye(len(layout))
        columns = [timelines(layout.start + x) - timelines(layout.start - x) for x in steps]
        expected = torch.stack(columns).flatten(1) / 2e-5
        jacobian = Jacobian(chain, layout, given, chain(given))
        gram = jacobian.gram(qubicml.Identity(chain.output_space))
    sizes = np.outer(*[expected.norm(dim=1).numpy()] * 2)
    np.testing.assert_allclose(gram / sizes, (expected @ expected.T).numpy() / sizes, atol=1e-6)
    change = np.random.default_rng(0).standard_normal(len(layout))
    assert relative_error(jacobian(change).detach().flatten(), change @ expected.numpy()) < 1e-6


@pytest.mark.parametrize(
    ("symbol", "truth"),
    [("U", {"gain": 0.8}), ("Hw", {"plate_angle": 0.1}), ("I", {"gain": np.linspace(1, 2, 16)})],
)
def test_retraining_finds_the_true_chain(nominal, sky, symbol, truth):
    network, tod = (
        qubicml.Network(nominal, train=False),
        nominal.with_constants(**truth).operator()(sky),
    )
    network.retrain(symbol, [(tod, sky)])
    assert relative_error(network.chain(sky), tod) < 1e-6


def test_refusals(nominal, echoed, sky):
    def refused(message, parameters, chain, observation=echoed):
        with pytest.raises(qubicml.InputError, match=message):
            qubicml.calibrate(observation, parameters, sky, chain=chain)

    chain = echoing(nominal)
    refused("did you mean 'Echo.share'", "share", Echo(nominal.timeline_space) @ chain)
    refused("in its tensor's shape", "share:detector", chain)
    refused("must be an operator from", "tau", chain["P":])
    refused("sky.projection", "pitch", chain)
    refused("give a function", "share", chain, [echoed, miscalibrated(nominal)[0]])
    chain["Echo"].spare = torch.nn.Parameter(torch.zeros(1))
    refused("no use of the parameter in Echo", "spare", chain)
