import healpy
import numpy as np
import pytest

import cmbclean
import qubicml
from qubicml.instrument.astrometry import galactic_to_equator
from qubicml.sky.emission import emission
from qubicml.sky.foregrounds import pysm_foregrounds


def test_the_cmb_has_cambs_spectra_and_r_adds_b_modes():
    spectra = qubicml.cmb_spectra(191, 0.1)
    found = healpy.anafast(qubicml.simulate_sky(64, r=0.1, foregrounds=False, seed=0))
    np.testing.assert_allclose((found[:3, 20:128] / spectra[:3, 20:128]).mean(-1), 1, atol=0.06)
    assert found[3, 20:128] @ spectra[3, 20:128] / np.sum(spectra[3, 20:128] ** 2) == pytest.approx(
        1, abs=0.2
    )
    tensors = 80 * 81 / (2 * np.pi) * (spectra - qubicml.cmb_spectra(191))[2, 80]
    assert tensors == pytest.approx(0.1 * 0.065, rel=0.15)


@pytest.mark.parametrize("nside", [32, 128])
def test_built_in_foregrounds(nside):
    frequencies = [23, 150, 220, 353]
    galaxy = np.subtract(
        *(qubicml.simulate_sky(nside, frequencies, foregrounds=on, seed=1) for on in (True, False))
    )
    field = healpy.query_disc(
        nside, healpy.ang2vec(0, -57, lonlat=True) @ galactic_to_equator(), 0.3
    )
    plane = healpy.query_strip(nside, 1.52, 1.62)
    assert (galaxy[:, 0] > 0).all()
    assert (galaxy[:, 0, plane].mean(-1) > 10 * galaxy[:, 0, field].mean(-1)).all()
    low, middle, high, highest = galaxy[:, 0, field].mean(-1)
    assert low > middle < high < highest
    assert 200 < highest < 800
    assert 0.003 < np.median(np.hypot(*galaxy[3, 1:, field].T) / galaxy[3, 0, field]) < 0.2
    # There is structure down to the pixel: the sky is drawn at this nside, not blown up.
    assert np.unique(galaxy[3, 0]).size == 12 * nside**2


def test_seeds_are_local():
    import torch

    before = np.random.get_state()[1].copy(), torch.get_rng_state()  # noqa: NPY002
    first, again, unseeded = (qubicml.simulate_sky(8, seed=seed) for seed in (1, 1, None))
    assert np.array_equal(first, again) and not np.array_equal(first, unseeded)
    acquisition = qubicml.Acquisition(
        qubicml.Settings(sky={"nside": 8}, scan={"pointings": 20, "seed": 0})
    )
    qubicml.Network(acquisition, "paper").reconstruct(qubicml.observe(acquisition, first, seed=0))
    assert np.array_equal(before[0], np.random.get_state()[1])  # noqa: NPY002
    assert torch.equal(before[1], torch.get_rng_state())


@pytest.mark.slow
def test_pysm_presets(pysm_templates):
    from astropy.utils import data

    with data.conf.set_temp("allow_internet", False):
        with_dust, without = (
            qubicml.simulate_sky(32, [150, 353], foregrounds=f, seed=0)
            for f in (["d1", "s1"], False)
        )
        low, high = np.median((with_dust - without)[:, 0], axis=-1)
        assert 15 < high / low < 30
        with pytest.raises(qubicml.InputError, match="nside 64, coarser than 128"):
            qubicml.simulate_sky(128, foregrounds="d1")
        with pytest.raises(qubicml.InputError, match="no preset 'x9'"):
            qubicml.simulate_sky(8, foregrounds="x9")


@pytest.mark.slow
def test_the_cleaners_galaxy_is_pysms(pysm_templates):
    frequencies = np.array([22.8, 70, 353])
    expected = pysm_foregrounds(["d1", "s1", "f1", "a2"], 32, frequencies)[:, 0]
    assert emission(cmbclean.pysm_galaxy(32), frequencies) == pytest.approx(expected, rel=1e-4)


def test_a_co_line_is_spread_over_its_sub_band(tmp_path, monkeypatch):
    from astropy.utils import data

    (tmp_path / "co").mkdir()
    template = tmp_path / "co" / "HFI_CompMap_CO-Type1_512_R2.00_ring.fits"
    healpy.write_map(template, np.full((3, 768), 1e-5), column_units="K_CMB", dtype=float)
    monkeypatch.setenv("PYSM_LOCAL_DATA", str(tmp_path))
    with data.conf.set_temp("allow_internet", False):
        found = pysm_foregrounds(["co1"], 8, np.array([215.0, 230, 230]), [10, 10, 5])[:, 0, 0]
    # PySM takes a template's 10 µK to be the line's integral over the frequency in GHz.
    assert found == pytest.approx([0, 1, 2], rel=0.01)
    with pytest.raises(qubicml.InputError, match="give bandwidths"):
        qubicml.simulate_sky(8, 230, foregrounds="co1")
