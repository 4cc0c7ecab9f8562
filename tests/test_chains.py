"""Composing, slicing, swapping, printing and fusing."""

import healpy
import numpy as np
import pytest
import torch
from conftest import make_acquisition, random_sky, relative_error
from hypothesis import given, strategies as st
from scipy.spatial.transform import Rotation

import qubicml


class Crosstalk(qubicml.Operator):
    def forward(self, tod):
        return tod + 0.1 * tod.roll(1, dims=-2)


def kinds(chain):
    return [type(stage).__name__ for stage in chain.plan()]


def test_composition_order_and_slices(small):
    chain, sky = small.operator(), random_sky(small)
    assert [member.symbol for member in chain] == [
        "U",
        "T",
        "A",
        "F",
        "P",
        "Hw",
        "L",
        "D",
        "I",
        "B",
    ]
    assert list(chain["D":] @ chain["Hw":"D"] @ chain[:5]) == list(chain)
    assert chain[-1] is chain["B"]
    assert relative_error(chain["Hw":](chain[:"Hw"](sky)), chain(sky)) < 1e-12


def test_spaces_are_checked_before_any_data_flows(small):
    chain = small.operator()
    with pytest.raises(qubicml.SpaceError, match="U gives .*W/m²/Hz, but F takes .* W/Hz"):
        chain["F"] @ chain["U"]
    with pytest.raises(qubicml.SpaceError, match="nside 16.*nside 32"):
        chain @ qubicml.PeakGaussian(qubicml.SkySpace(16), 0.1)
    here, there = (qubicml.Embedding(small.sky_space, pixels) for pixels in ([1, 2], [1, 3]))
    with pytest.raises(qubicml.SpaceError, match="other pixels"):
        here @ there.T
    with pytest.raises(qubicml.SpaceError, match=r"\(12288, 3\)"):
        chain(random_sky(small).T)
    with pytest.raises(qubicml.SpaceError):
        chain["B"] = chain["U"]
    assert isinstance(chain["B"], qubicml.Bolometer)


def test_a_swapped_module_and_a_changed_constant_take_effect(small):
    chain, sky = small.operator(), random_sky(small)
    before = chain(sky)
    chain["T"] = qubicml.Atmosphere(chain["T"].input_space, 0.5)
    chain["I"].factor *= 3
    assert relative_error(chain(sky), 1.5 * before) < 1e-12


def test_a_plan_is_kept_until_something_changes():
    chain = make_acquisition(40, scan={"pointings": 20}).operator()
    weights = qubicml.WhiteWeights(chain.output_space, 1e-18, np.ones(20))
    normal = chain.T @ weights @ chain
    sky = torch.rand(chain.input_space.shape, dtype=torch.float64)
    edits = [
        lambda: chain["I"].factor.mul_(2),
        lambda: setattr(chain["T"].factor, "data", chain["T"].factor / 3),
        lambda: setattr(chain["F"], "factor", chain["F"].factor * 2),
        lambda: chain["P"].weights.numpy()[..., 0].fill(0),
        lambda: chain["Hw"].angle.data.add_(0.1),
        lambda: weights.mask.numpy()[:7].fill(0),
        lambda: weights.sigma.data.mul_(2),
        lambda: setattr(chain["B"], "period", 0.01),
    ]
    for edit in edits:
        before, plan = normal(sky), normal.plan()
        assert normal.plan() == plan
        edit()
        assert relative_error(normal(sky), before) > 1e-3
        assert relative_error(normal(sky), normal.plain()(sky)) < 1e-12


def test_a_kept_plan_gives_way_to_gradients():
    chain = make_acquisition(40, scan={"pointings": 20}).operator()
    weights = qubicml.WhiteWeights(chain.output_space, 1e-18, np.ones(20))
    weighted, sky = weights @ chain, torch.rand(chain.input_space.shape, dtype=torch.float64)
    with torch.inference_mode():
        weighted(sky)
    weighted(sky.clone().requires_grad_()).sum().backward()
    weights.sigma.requires_grad_()
    for _ in range(2):
        with torch.no_grad():
            total = weighted(sky).sum()
        (gradient,) = torch.autograd.grad(weighted(sky).sum(), weights.sigma)
        assert relative_error(gradient * 1e-18, -2 * total) < 1e-12


def test_printing(small_network):
    rows = repr(small_network).splitlines()[2:]
    assert [row.split()[1] for row in rows] == [
        f"{s}⁻¹" for s in ("B", "I", "D", "L", "Hw", "P", "F", "A", "T", "U")
    ]
    assert "dynamic, exact" in rows[0] and "tau=0.01" in rows[0]
    assert "analytic, approximate" in rows[3]
    assert "learnable, approximate" in rows[5] and "coefficients=[" in rows[5]


def test_the_fast_path_is_the_default(small, small_network):
    chain = small.operator()
    valid = np.random.default_rng(0).random(small.tod_shape) > 0.1
    weights = qubicml.NoiseModel.of(small).weights(small, valid)
    assert kinds(chain) == ["FusedProjection"]
    assert kinds(chain.T @ chain) == kinds(chain.T @ weights @ chain) == ["FusedNormal"]
    assert kinds(small_network) == ["Solve"]
    normal, sky = chain.T @ weights @ chain, random_sky(small)
    assert relative_error(normal(sky), normal.plain()(sky)) < 1e-12
    assert relative_error(normal(sky.astype(np.float32)), normal(sky)) < 1e-5


def test_a_product_space_splits_and_joins():
    sky, timelines = qubicml.SkySpace(1), qubicml.TimelineSpace(2, 5)
    space = qubicml.ProductSpace(sky, timelines)
    parts = torch.rand(4, 3, 12), torch.rand(4, 2, 5)
    assert space.join(parts).shape == (4, 46)
    assert all(map(torch.equal, space.split(space.join(parts)), parts))
    nested = qubicml.ProductSpace(space, sky)
    assert torch.equal(qubicml.Identity(nested)([parts, parts[0]])[:, :46], space.join(parts))
    for wrong, message in [
        (parts[:1], "1 parts are given for the 2"),
        (parts[::-1], r"\(4, 2, 5\) is not a sky"),
        ((parts[0], parts[1][0]), "different batch axes"),
    ]:
        with pytest.raises(qubicml.SpaceError, match=message):
            space.join(wrong)


def test_sums_and_blocks_are_their_matrices():
    space, generator = qubicml.TimelineSpace(2, 3), np.random.default_rng(0)
    a, b = qubicml.Scaling(space, generator.random((2, 3))), Crosstalk(space)
    A, B = a.dense(), b.dense()
    row, column = qubicml.BlockRow(a, b), qubicml.BlockColumn(b, a)
    diagonal = qubicml.BlockDiagonal(a, b)
    for operator, matrix in [
        (np.float64(2) * (a @ b) - b + qubicml.Identity(space), 2 * A @ B - B + torch.eye(6)),
        (row, torch.hstack([A, B])),
        (column, torch.vstack([B, A])),
        (-diagonal @ diagonal, -torch.block_diag(A @ A, B @ B)),
        (row @ diagonal, torch.hstack([A @ A, B @ B])),
        (row @ (3 * diagonal) @ column, 3 * (A @ A @ B + B @ B @ A)),
        (column @ row, torch.vstack([B, A]) @ torch.hstack([A, B])),
    ]:
        assert relative_error(operator.dense(), matrix) < 1e-14


def test_blocks_check_their_spaces(small):
    chain = small.operator()
    with pytest.raises(qubicml.SpaceError, match="U, takes .*µK_CMB, but block 1, T, takes"):
        qubicml.BlockColumn(chain["U"], chain["T"])
    with pytest.raises(qubicml.SpaceError, match="T, gives .*, but .* A, gives .* W/Hz"):
        chain["T"] + chain["A"]
    with pytest.raises(qubicml.SpaceError, match=r"gives \[timelines .*; a sky .*\], but"):
        qubicml.BlockRow(chain.T, chain.T) @ qubicml.BlockColumn(chain, chain["U"])
    with pytest.raises(TypeError, match="holds Operators, not list"):
        qubicml.BlockRow([chain, chain])


@pytest.mark.parametrize("written_as", ["blocks", "sum"])
def test_stacked_scans_never_form_their_timelines(written_as):
    chains = [make_acquisition(20, scan={"pointings": n}).operator() for n in (30, 40)]
    weights = [
        qubicml.WhiteWeights(chain.output_space, 1e-18, np.arange(n) % 3 > 0)
        for chain, n in zip(chains, (30, 40), strict=True)
    ]
    if written_as == "blocks":
        stack = qubicml.BlockColumn(*chains)
        normal = stack.T @ (2 * qubicml.BlockDiagonal(*weights)) @ stack
    else:
        normal = chains[0].T @ weights[0] @ chains[0] - chains[1].T @ weights[1] @ chains[1]
    pixels = qubicml.Embedding(normal.input_space, chains[0]["P"].table.pixels[::2])
    feed = pixels @ qubicml.Scaling(pixels.input_space, 3.0)
    for operator in normal @ qubicml.Identity(normal.input_space), feed.T @ normal @ feed:
        (terms,) = operator.plan()
        assert isinstance(terms, qubicml.Sum)
        assert [kinds(term) for term in terms] == [["FusedNormal"]] * 2
        sky = torch.rand(operator.input_space.shape, dtype=torch.float64)
        assert relative_error(operator(sky), operator.plain()(sky)) < 1e-12


def test_a_subclass_that_changes_forward_is_not_fused_away(small):
    class Doubling(qubicml.HalfWavePlate):
        def forward(self, values):
            return 2 * super().forward(values)

    chain, sky = small.operator(), random_sky(small)
    before = chain(sky)
    chain["Hw"] = Doubling(chain["Hw"].input_space, chain["Hw"].angle)
    assert relative_error(chain(sky), 2 * before) < 1e-12
    assert qubicml.dot_test(chain) < 1e-12


def test_an_operator_of_ones_own(small):
    chain = Crosstalk(small.timeline_space) @ small.operator()
    assert qubicml.dot_test(chain) < 1e-12

    @qubicml.inverts(Crosstalk)
    class CrosstalkInverse(qubicml.Inverse):
        def forward(self, tod):
            return sum((-0.1) ** k * tod.roll(k, dims=-2) for k in range(16))

    sky = random_sky(small)
    maps = qubicml.Network(small, chain=chain).reconstruct(chain(sky))
    assert (qubicml.rms_error(maps.sky, sky, maps.patch) < 0.02).all()


def test_dot_test_notices_a_wrong_adjoint(small):
    class Wrong(Crosstalk):
        def adjoint(self, tod):
            return self.forward(tod)

    assert qubicml.dot_test(Wrong(small.timeline_space)) > 1e-3


def test_threads_do_not_change_the_result(small):
    chain, sky, threads = small.operator(), random_sky(small), torch.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append((chain.T @ chain)(sky))
    finally:
        torch.set_num_threads(threads)
    assert relative_error(*results) < 1e-12


def test_many_hits_on_one_pixel_lose_no_precision():
    acquisition = make_acquisition(sky={"nside": 1}, scan={"pointings": 20_000})
    normal = (
        acquisition.operator().T
        @ qubicml.NoiseModel.of(acquisition).weights(acquisition)
        @ acquisition.operator()
    )
    sky = np.ones(acquisition.sky_space.shape)
    assert relative_error(normal(sky.astype(np.float32)), normal(sky)) < 1e-5


@given(seed=st.integers(0, 2**32), order=st.integers(0, 10), speed=st.floats(0, 1e-4))
def test_pixels_are_healpys(seed, order, speed):
    generator = np.random.default_rng(seed)
    rotations = Rotation.random(20, generator).as_matrix()
    axes, _, directions = (
        Rotation.random(300, generator)
        .as_matrix()
        .reshape(1, 100, 3, 3, 3)
        .transpose(3, 0, 1, 2, 4)
    )
    velocity = speed * rotations[:, 0]
    table = qubicml.PeakTable(2**order, rotations, directions, axes, velocity)
    vectors = directions.reshape(-1, 3) @ rotations - velocity[:, None]
    assert np.array_equal(
        table.pixels[table.index[0]], healpy.vec2pix(2**order, *vectors.transpose(2, 0, 1))
    )


def test_the_poles_and_the_axes_have_pixels_and_finite_responses():
    directions = np.r_[np.eye(3), -np.eye(3)].reshape(1, 6, 1, 3)
    table = qubicml.PeakTable(4, np.eye(3)[None], directions, np.roll(directions, 1, -1))
    centres = np.array(healpy.pix2vec(4, table.pixels[table.index[0, 0]])).T
    assert ((centres * directions[0, :, 0]).sum(-1) > np.cos(healpy.max_pixrad(4)) - 1e-12).all()
    assert qubicml.Projection(qubicml.SkySpace(4), table, 1.0)(np.ones((3, 192))).isfinite().all()
    with pytest.raises(ValueError, match="orthogonal"):
        qubicml.PeakTable(4, np.full((1, 3, 3), np.nan), directions, directions)


def test_the_peaks_gaussian_is_healpys_smoothing(small):
    sky, gaussian = random_sky(small), qubicml.PeakGaussian(small.sky_space, np.radians(3))
    assert relative_error(gaussian(sky)[1:], healpy.smoothing(sky, fwhm=np.radians(3))[1:]) < 1e-8
    assert relative_error(gaussian(sky)[0], healpy.smoothing(sky[0], fwhm=np.radians(3))) < 1e-8
