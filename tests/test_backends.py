"""Every kernel gives the same pass: for one sky, a batch or merged runs, and on the GPU."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import make_acquisition, relative_error

import qubicml

BANDS = {"config": "FI", "type": "DB", "sub_bands": 4, "maps": 4}
SLOW = {"kind": "sweep", "period_s": 0.0064, "duration_h": 0.004, "plate": "spinning"}
CASES = {
    "white": {},
    "bands": {"instrument": BANDS, "scan": {"pointings": 900}, "sky": {"nside": 16}},
    "bilinear": {"sky": {"projection": "bilinear", "stokes": "I"}},
}


@pytest.mark.parametrize("case", ["white", "bands", "bilinear"])
@pytest.mark.parametrize("mask", [None, "samples", "all"])
def test_a_batch_gives_each_members_pass(case, mask):
    acquisition, generator = make_acquisition(15, **CASES[case]), torch.Generator().manual_seed(0)
    chain, space = acquisition.operator(), acquisition.timeline_space
    shapes = {None: None, "samples": space.shape[-1:], "all": space.shape}
    valid = mask and torch.rand(shapes[mask], generator=generator) < 0.7
    weights = qubicml.WhiteWeights(space, 1e-18, valid)
    skies = torch.randn(19, *chain.input_space.shape, generator=generator)
    timelines = torch.stack([chain(sky) for sky in skies])
    assert relative_error(chain(skies), timelines) < 1e-6
    expected = torch.stack([chain.T(weights(x)) for x in timelines])
    assert relative_error(chain.T(weights(timelines)), expected) < 1e-6
    assert relative_error((chain.T @ weights @ chain)(skies), expected) < 1e-5


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_merged_runs_give_the_plain_chain(dtype, tolerance):
    instrument = BANDS | {"maps": 2, "tau_s": 0}
    acquisition = make_acquisition(200, instrument=instrument, scan=SLOW, sky={"nside": 128})
    table, chain = acquisition.table, acquisition.operator()
    generator, index, space = torch.Generator().manual_seed(0), table.index, chain.output_space
    again = acquisition.with_pointing(acquisition.pointing, table.merged).table
    assert sum(x.nbytes for x in table.runs) < index.nbytes / 2
    assert np.array_equal(again.index, index)
    sky, plain = torch.randn(chain.input_space.shape, generator=generator), chain.plain()
    tod = plain(sky.double())
    assert relative_error(chain(sky.to(dtype)), tod) < tolerance
    for shape in space.shape[-1:], space.shape:
        weights = qubicml.WhiteWeights(space, 1e-18, torch.rand(shape, generator=generator) < 0.7)
        expected = plain.T(weights(tod))
        assert relative_error(chain.T(weights(tod.to(dtype))), expected) < tolerance
        assert relative_error((chain.T @ weights @ chain)(sky.to(dtype)), expected) < tolerance


def test_a_weight_for_each_sample_and_a_choice_of_pixels_on_one_side():
    chain = make_acquisition(40, scan={"pointings": 50}).operator()
    weights = qubicml.Scaling(chain.output_space, 1e40 * (np.arange(50.0) % 3))
    pixels = qubicml.Embedding(chain.input_space, np.arange(0, 12288, 2))
    normal = chain.T @ weights @ chain @ pixels
    assert [type(stage).__name__ for stage in normal.plan()] == ["FusedNormal"]
    assert qubicml.dot_test(normal) < 1e-12
    for batch in (), (5,):
        skies = torch.rand(*batch, *normal.input_space.shape, dtype=torch.float64)
        assert relative_error(normal(skies), normal.plain()(skies)) < 1e-12


def test_a_plans_arrays_follow_it_and_are_not_saved():
    chain = make_acquisition(40, scan={"pointings": 5}).operator()
    weights = qubicml.WhiteWeights(chain.output_space, 1e-18, np.arange(5) > 0)
    normal, sky = chain.T @ weights @ chain, torch.rand(chain.input_space.shape)
    saved = set(normal.state_dict())
    normal(sky)
    (fused,) = normal.plan()
    assert set(normal.state_dict()) == saved and not fused.state_dict()
    moved = dict(fused.to("meta").named_buffers())
    assert {"basis", "mask", "samples", "in_sky"} <= {name.split(".")[-1] for name in moved}
    assert all(buffer.is_meta for buffer in moved.values())
    with pytest.raises(ValueError, match="run on cpu or cuda, not on meta"):
        fused(sky)


def on_the_gpu():
    """Every kind of pass, against the CPU's."""
    from operators.backends.cuda import driver

    for case in "bands", "bilinear":
        sections = CASES[case] | {"scan": {"pointings": 5}}
        chain = make_acquisition(120, **sections).operator()
        valid = np.random.default_rng(0).random(chain.output_space.shape) < 0.7
        normals = [
            chain.T @ qubicml.WhiteWeights(chain.output_space, 1e-18, mask) @ chain
            for mask in (valid, np.arange(5) != 2)
        ]
        skies, results = torch.rand(2, *chain.input_space.shape), []
        for device in "cpu", "cuda":
            qubicml.set_device(device)
            assert chain["P"].table not in driver._uploaded
            tod = chain(skies)
            results.append([tod, chain.T(tod * 1e36), *(normal(skies) for normal in normals)])
        assert chain["P"].table in driver._uploaded
        assert max(map(relative_error, *results)) < 1e-5


@pytest.mark.slow
def test_the_gpu_kernel_in_the_simulator():
    subprocess.run(
        [sys.executable, "-c", "import test_backends; test_backends.on_the_gpu()"],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        cwd=Path(__file__).parent,
        check=True,
    )


def test_a_missing_gpu_is_named():
    with pytest.raises(ValueError, match="cpu or cuda"):
        qubicml.set_device("gpu")
