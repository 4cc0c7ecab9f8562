"""One list of operators drives the checks of the adjoint, dense form, gradients and inverses."""

import copy
import runpy

import numpy as np
import pytest
import torch
from conftest import ROOT, make_acquisition, relative_error

import qubicml
from operators.instrument.mixing import BeamModes

FAST = {"pointings": 7, "period_s": 0.0064}


def tiny(every=83, **sections):
    sections["sky"] = {"nside": 2} | sections.get("sky", {})
    return make_acquisition(every, **{"scan": FAST} | sections)


def bands(spectrum="linear"):
    instrument = {"config": "FI", "type": "DB", "sub_bands": 8, "maps": 4, "spectrum": spectrum}
    return tiny(331, instrument=instrument, sky={"nside": 1})


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def member(symbol, build=tiny):
    return lambda: build().operator()[symbol]


def correlated_weights():
    space = qubicml.TimelineSpace(3, 20)
    valid = np.random.default_rng(0).random(space.shape) > 0.2
    noise = dict(knee=[1, 2, 3], coupling=[1, 2, 1], common_knee=5)
    return qubicml.CorrelatedWeights(space, [1, 2, 3], valid, period=0.01, starts=[0, 12], **noise)


def with_offsets():
    """H s + G a, where G gives each detector a constant."""
    chain = tiny().operator()
    space = chain.output_space

    class Offsets(qubicml.Operator):
        def forward(self, values):
            return 1e-20 * values.expand(*values.shape[:-1], space.samples)

    return qubicml.BlockRow(chain, Offsets(space.replace(samples=1), space))


def two_scans():
    return qubicml.BlockColumn(tiny().operator(), tiny(scan={"pointings": 5}).operator())


SOME_PIXELS = qubicml.SkySpace(2, bands=2, pixels=np.array([7, 3, 20, 21, 30]))


def mixing():
    matrix = np.random.default_rng(0).normal(size=(2, 3, 2))
    return qubicml.Mixing(SOME_PIXELS, matrix, np.array([1, 1, 0, 0, 1]))


def diagonal(*symbols):
    return lambda: qubicml.BlockDiagonal(*(tiny().operator()[symbol] for symbol in symbols))


# What is undone: "both" ways, "output" (H H⁻¹ = 1), "input" (H⁻¹ H = 1), by a "solve", or None.
OPERATORS = {
    **{symbol: (member(symbol), "both") for symbol in ("U", "T", "A", "F", "Hw", "D", "I", "B")},
    "L": (member("L"), "output"),
    "P": (member("P"), "solve"),
    "H": (lambda: tiny().operator(), "solve"),
    "P, bilinear": (member("P", lambda: tiny(sky={"projection": "bilinear"})), "solve"),
    "H, bilinear": (lambda: tiny(sky={"projection": "bilinear"}).operator(), "solve"),
    "H, intensity": (lambda: tiny(sky={"stokes": "I"}).operator(), "solve"),
    "L, intensity": (member("L", lambda: tiny(sky={"stokes": "I"})), "both"),
    "L, two grids": (member("L", lambda: tiny(124, instrument={"grids": 2})), "output"),
    "H, two grids": (lambda: tiny(124, instrument={"grids": 2}).operator(), "solve"),
    "H, 25 peaks": (lambda: tiny(instrument={"kmax": 2}).operator(), "solve"),
    "H, brightest peaks": (
        lambda: tiny(instrument={"kmax": 3, "peak_fraction": 0.9}).operator(),
        "solve",
    ),
    "B, several scans": (
        lambda: qubicml.Bolometer(qubicml.TimelineSpace(2, 9), [0.01, 0.03], 0.01, [0, 4]),
        "both",
    ),
    "S": (member("S", bands), "input"),
    "Sum": (member("Sum", bands), "output"),
    "U, sub-bands": (member("U", bands), "both"),
    "P, sub-bands": (member("P", bands), "solve"),
    "H, sub-bands": (lambda: bands().operator(), "solve"),
    "H, flat sub-bands": (lambda: bands("flat").operator(), "solve"),
    "H, before the sum": (lambda: bands("flat").operator()[:"Sum"], "solve"),
    "E": (lambda: qubicml.Embedding(qubicml.SkySpace(2), [7, 3, 40]), "input"),
    "Mix": (mixing, "input"),
    "Gm": (
        lambda: BeamModes(
            SOME_PIXELS, np.arange(6) ** np.array([[1], [2]]) / 30, np.arange(5) != 1
        ),
        None,
    ),
    "Echo": (lambda: example("fit_own_operator")["Echo"](qubicml.TimelineSpace(2, 9), 0.1), "both"),
    "G": (lambda: qubicml.PeakGaussian(qubicml.SkySpace(2), 0.5), None),
    "W": (
        lambda: qubicml.WhiteWeights(qubicml.TimelineSpace(2, 2), [1, 2], [[1, 0], [1, 1]]),
        None,
    ),
    "W, correlated": (correlated_weights, None),
    "identity": (lambda: qubicml.Identity(qubicml.SkySpace(1)), "both"),
    "multiple": (lambda: -2 * tiny().operator(), "solve"),
    "sum": (lambda: tiny().operator() - 3 * tiny(instrument={"kmax": 2}).operator(), None),
    "row": (with_offsets, None),
    "column": (two_scans, None),
    "diagonal": (diagonal("Hw", "B"), "both"),
    "diagonal, with L": (diagonal("Hw", "L"), "output"),
}


@pytest.fixture(params=OPERATORS, scope="module")
def entry(request):
    build, undone = OPERATORS[request.param]
    return build(), undone


@pytest.fixture
def operator(entry):
    return entry[0]


def sample(space, *batch, seed=0):
    return torch.randn(
        *batch, *space.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64
    )


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_adjoint(operator, dtype, limit):
    assert qubicml.dot_test(operator, dtype) < limit


def test_dense_form(operator):
    matrix, x = operator.plain().dense(), sample(operator.input_space)
    assert relative_error(operator.dense(), matrix) < 1e-12
    assert relative_error(operator.T.dense(), matrix.T) < 1e-12
    assert relative_error(operator(x).flatten(), matrix @ x.flatten()) < 1e-12
    assert (
        relative_error((operator.T @ operator)(x).flatten(), matrix.T @ (matrix @ x.flatten()))
        < 1e-12
    )


def test_batches_and_float32(operator):
    x = sample(operator.input_space, 2, 3)
    before, image = x.clone(), operator(x)
    assert torch.equal(x, before)
    assert image.shape == (2, 3, *operator.output_space.shape)
    assert relative_error(image[1, 2], operator(x[1, 2])) < 1e-12
    for converted in (operator, copy.deepcopy(operator).float()):
        single = converted(x.float())
        assert single.dtype == torch.float32
        assert relative_error(single, image) < 1e-5


def test_gradient_in_the_input(operator):
    x = sample(operator.input_space).requires_grad_()
    size = operator(x).detach().abs().max()
    assert torch.autograd.gradcheck(lambda x: operator(x) / size, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: (operator(x) / size) ** 2, x, fast_mode=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("symbol", "name"),
    [(symbol, "factor") for symbol in "UTAFDI"]
    + [("B", "tau"), ("Hw", "angle"), ("L", "response"), ("P", "weights")],
)
def test_gradient_in_each_constant(symbol, name, transposed):
    forward = tiny().operator()
    chain, constant = forward.T if transposed else forward, getattr(forward[symbol], name)
    x, y = sample(chain.input_space), sample(chain.output_space, seed=1)
    direction = constant.detach() * (1 + torch.arange(constant.numel()).reshape(constant.shape) % 3)
    constant.requires_grad_()
    (gradient,) = torch.autograd.grad((chain(x) * y).sum(), constant)
    constant.requires_grad_(False)
    values = []
    for step in (1e-6, -2e-6):
        constant += step * direction
        values.append((chain(x) * y).sum())
    assert relative_error((gradient * direction).sum(), (values[0] - values[1]) / 2e-6) < 1e-6


def test_inverse(entry):
    operator, undone = entry
    if undone is None:
        with pytest.raises(TypeError, match="@inverts"):
            operator.inverse()
        return
    inverse = operator.inverse()
    assert (inverse.input_space, inverse.output_space) == (
        operator.output_space,
        operator.input_space,
    )
    x, y = sample(operator.input_space), sample(operator.output_space)
    # Each is applied by itself, since in one chain the two would cancel unseen.
    if undone == "solve":
        of_p = inverse["P"] if isinstance(inverse, qubicml.Sequential) else inverse
        of_p.unmixing.stopping = qubicml.Stopping(tolerance=1e-7)
        assert relative_error(operator(inverse(operator(x))), operator(x)) < 1e-3
        return
    assert inverse.exact == (undone == "both")
    assert (relative_error(inverse(operator(x)), x) < 1e-12) == (undone in ("both", "input"))
    assert (relative_error(operator(inverse(y)), y) < 1e-12) == (undone in ("both", "output"))
    assert qubicml.dot_test(inverse) < 1e-12


def test_hand_written_matrices():
    space = qubicml.TimelineSpace(2, 1, stokes="IQU")
    cos, sin = np.cos(4 * 0.3), np.sin(4 * 0.3)
    turn = np.kron([[1, 0, 0], [0, cos, sin], [0, -sin, cos]], np.eye(2))
    np.testing.assert_allclose(qubicml.HalfWavePlate(space, [0.3]).dense(), turn, atol=1e-15)
    grids = [[0.5, 0, 0.5, 0, 0, 0], [0, 0.5, 0, -0.5, 0, 0]]
    np.testing.assert_allclose(qubicml.Polariser(space, [0, 1]).dense(), grids)
    a = np.exp(-0.5)
    lag = [[1, 0, 0], [a, 1 - a, 0], [a * a, a * (1 - a), 1 - a]]
    np.testing.assert_allclose(
        qubicml.Bolometer(qubicml.TimelineSpace(1, 3), 0.02, 0.01).dense(), lag
    )


def test_the_continuous_inverse_is_the_limit_of_the_exact_one():
    errors = []
    for period in (1e-3, 1e-4):
        time = np.arange(0, 1, period)
        signal = torch.tensor(np.exp(-(((time - 0.5) / 0.05) ** 2)))[None]
        bolometer = qubicml.Bolometer(qubicml.TimelineSpace(1, len(time)), 0.01, period)
        inverse = qubicml.ContinuousBolometerInverse(bolometer)
        errors.append(relative_error(inverse(bolometer(signal)), signal))
    assert (inverse.kind, inverse.exact, inverse.tau) == ("dynamic", False, bolometer.tau)
    assert errors[0] < 0.02
    assert errors[1] == pytest.approx(errors[0] / 10, rel=0.1)
