"""Maps from other instruments, and how they travel with observations."""

from dataclasses import replace

import healpy
import numpy as np
import pytest

import qubicml
from qubicml.sky.emission import Component, emission

SKY = np.random.default_rng(0).normal(0, 50, (3, 768))


def test_a_top_hat_integrates_dust():
    dust, fine = [Component(1.0, 353, 1.54, temperature=20)], np.linspace(317.7, 388.3, 2001)
    response = 1 / qubicml.units.to_cmb("MJy/sr", fine)
    exact = np.trapezoid(response * emission(dust, fine)[:, 0]) / np.trapezoid(response)
    planck = qubicml.ExternalMap.of(qubicml.PLANCK[353], SKY)
    found = planck.weights @ emission(dust, planck.frequencies_ghz)[:, 0]
    assert found == pytest.approx(exact, rel=1e-6)
    noise = planck.with_noise(np.random.default_rng(1)).sky - SKY
    side = healpy.nside2resol(8, arcmin=True)
    assert side * noise.std(1) == pytest.approx([154, 439, 439], rel=0.1)


def test_they_are_read_stored_and_counted_once(tmp_path):
    holed = np.where(np.arange(768) < 5, qubicml.UNSEEN, SKY * 1e-6)
    healpy.write_map(tmp_path / "353.fits", holed, coord="G", column_units="K_CMB", dtype=float)
    dust = qubicml.read_external(qubicml.ExternalBand(map=tmp_path / "353.fits"), 8)
    assert np.isinf(dust.sigma[:, :5]).all() and dust.sky[:, 5:] == pytest.approx(SKY[:, 5:])
    low = qubicml.ExternalMap(SKY, 2.0, [28, 32], 0.5, [1, 3])
    assert low.frequency_ghz == 31

    def observed(seed, *external):
        scan = {"pointings": 6, "seed": seed}
        settings = qubicml.Settings(instrument={"config": "TD"}, sky={"nside": 8}, scan=scan)
        return replace(qubicml.observe(qubicml.Acquisition(settings), SKY), external=external)

    qubicml.write_observation(tmp_path / "one.h5", observed(1, dust))
    assert qubicml.read_observation(tmp_path / "one.h5").external[0].same_as(dust)
    joined = qubicml.Dataset([tmp_path / "one.h5", observed(2, low, dust)]).external
    assert len(joined) == 2 and joined[0].same_as(dust) and joined[1].same_as(low)


@pytest.mark.parametrize(
    "arguments",
    [
        (SKY.T, 1, 353),
        (SKY, np.ones(3), 353),
        (SKY, -1, 353),
        (SKY, 1, 353e9),
        (SKY, 1, [100, 110], 0, [1]),
    ],
)
def test_bad_maps_are_refused(arguments):
    with pytest.raises(qubicml.InputError):
        qubicml.ExternalMap(*arguments)
