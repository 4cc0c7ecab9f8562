"""cond(HᵀH) is the squared ratio of the largest to the smallest non-zero singular value of H."""

import numpy as np
import pytest
import torch
from conftest import from_reference, make_acquisition, random_sky

import qubicml


@pytest.fixture(scope="module")
def one_pointing():
    acquisition = make_acquisition(
        instrument={"config": "FI"}, sky={"nside": 256}, scan={"pointings": 1}
    )
    return acquisition.operator(), acquisition.table.pixels


def condition_of_rows(chain):
    """From H Hᵀ, which has the same non-zero eigenvalues and is only detectors × detectors."""
    return qubicml.condition_number(chain @ chain.T) ** 0.5


def test_one_pointing_is_ill_conditioned(one_pointing):
    chain, pixels = one_pointing
    found = condition_of_rows(chain @ qubicml.Embedding(chain.input_space, pixels))
    gains = chain["D"].factor
    print(
        f"cond(HᵀH) for one pointing: {found:.0f}; D alone: {(gains.max() / gains.min()) ** 2:.1f}"
    )
    assert 340 <= found <= 1900


def test_the_rest_falls_to_one_with_the_analytic_inverses(one_pointing):
    """Without Hw and L, B, and P, what remains is I D on the timelines and F A T U on the sky."""
    chain, _ = one_pointing
    on_timelines, on_sky = chain["D":"B"], chain[:"P"]
    assert qubicml.condition_number(on_timelines) == pytest.approx(40.5, rel=0.01)
    undone = (on_timelines.inverse() @ on_timelines).plain()
    assert qubicml.condition_number(undone) == pytest.approx(1, abs=1e-12)
    # The sky's operators are diagonal, so their singular values are what they make of ones.
    diagonal = (on_sky.inverse() @ on_sky).plain()(np.ones(on_sky.input_space.shape))
    assert (diagonal.max() / diagonal.min()).item() ** 2 == pytest.approx(1, abs=1e-12)
    assert diagonal.mean().item() == pytest.approx(1, abs=1e-12)


def test_the_network_brings_the_patch_near_the_identity(reference):
    acquisition = from_reference(reference / "fi150_mapmaking")
    network = qubicml.Network(acquisition)
    graph = network.graph
    sky = torch.randn(
        graph.space.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64
    )
    tod = graph.observe(sky)

    def distance(estimate):
        return ((estimate - sky)[:, graph.patch[0]].norm() / sky[:, graph.patch[0]].norm()).item()

    fixed, checked = (
        distance(network.unmixing.filter(graph.back_project(tod)[0])),
        distance(network.solve(tod).sky),
    )
    print(f"|H⁻¹H x − x|/|x| on the patch: {fixed:.1e} filter alone, {checked:.1e} checked")
    assert fixed < 1e-2
    assert checked < 1e-4


def test_every_module_applied_in_turn_gives_the_fused_result():
    acquisition = make_acquisition(scan={"period_s": 0.0064})
    network = qubicml.Network(acquisition, precision=torch.float64)
    tod = (
        qubicml.observe(acquisition, random_sky(acquisition), presmoothed=True, seed=0)
        .tod[0]
        .astype(float)
    )
    np.testing.assert_allclose(network.plain()(tod), network(tod), atol=1e-6)
