from types import SimpleNamespace

import numpy as np
import pyoperators
import pytest
from astropy.time import Time
from conftest import make_acquisition, random_sky, relative_error

import qubicml
from qubicml.interop.export_qubicsoft import export


@pytest.mark.parametrize("stokes", ["IQU", "I"])
def test_our_operators_in_their_pcg_give_our_iterates(stokes):
    acquisition = make_acquisition(sky={"stokes": stokes})
    observation = qubicml.observe(acquisition, random_sky(acquisition), presmoothed=True, seed=0)
    forward, weights = map(
        qubicml.to_pyoperators, (acquisition.operator(), observation.noise.weights(acquisition))
    )
    assert forward.shapein == ((12288, 3) if stokes == "IQU" else (12288,))
    coverage = forward.T(np.ones(forward.shapeout)).reshape(12288, -1)[:, 0]
    jacobi = pyoperators.DiagonalOperator(
        np.where(coverage > 0, 1 / coverage.clip(1e-99), 0), broadcast="rightward"
    )
    theirs = pyoperators.pcg(
        forward.T * weights * forward,
        (forward.T * weights)(observation.tod[0]),
        M=jacobi,
        maxiter=8,
    )

    network = qubicml.network_for(observation)
    network.solver = network.solver.model_copy(update={"max_passes": 8})
    ours = qubicml.solve_by_pcg(network, observation.tod)
    assert relative_error(network.graph.embedding(ours.sky).T.squeeze(), theirs["x"]) < 1e-4
    assert ours.history[-1] == pytest.approx(theirs["error"], rel=1e-3)


def test_their_operators_in_our_chains():
    from pysimulators import ConvolutionTruncatedExponentialOperator

    acquisition = make_acquisition(scan={"period_s": 0.005, "pointings": 50})
    chain, sky = (
        acquisition.operator(),
        np.stack([random_sky(acquisition, seed) for seed in range(2)]),
    )
    expected = chain(sky)
    plate = pyoperators.Rotation3dOperator("X", -4 * acquisition.pointing.angle_hwp, degrees=True)
    chain["Hw"] = qubicml.from_pyoperators(plate, chain["Hw"].input_space)
    chain["B"] = qubicml.from_pyoperators(
        ConvolutionTruncatedExponentialOperator(2.0), chain.output_space
    )
    assert relative_error(chain(sky), expected) < 1e-10
    assert qubicml.dot_test(chain) < 1e-10
    with pytest.raises(qubicml.SpaceError, match=r"\(5,\)"):
        qubicml.from_pyoperators(pyoperators.DiagonalOperator(np.arange(5.0)), chain.output_space)


class Sized(SimpleNamespace):
    def __len__(self):
        return self.length


def imitate_qubicsoft(acquisition, closed):
    """The attributes of a `QubicAcquisition` for the same observation, with some horns closed."""
    instrument, pointing, hardware = (
        acquisition.instrument,
        acquisition.pointing,
        acquisition.instrument.hardware,
    )
    columns = [("name", "S16"), *((name, float) for name in "tre"), ("n", int)]
    detector = SimpleNamespace(
        center=instrument.detector_centres,
        area=2.7e-3**2,
        efficiency=0.8,
        quadrant=3,
        nep=2.05e-16,
        fknee=0,
        fslope=1,
        tau=np.array(acquisition.settings.instrument.tau_s),
    )
    live = Sized(
        length=len(instrument),
        config="TD",
        FRBW=0.25,
        ripples=False,
        use_file=False,
        d={},
        detector=detector,
        filter=SimpleNamespace(nu=150e9, bandwidth=37.5e9),
        horn=Sized(length=64, open=np.arange(64) >= closed, spacing=0.014, radius=0.0066, angle=45),
        optics=SimpleNamespace(polarizer=True, components=np.array(hardware.optics[150], columns)),
        synthbeam=SimpleNamespace(
            kmax=1, fraction=1.0, peak150=SimpleNamespace(fwhm=np.radians(0.93))
        ),
        primary_beam=SimpleNamespace(fwhm=np.radians(13), nu=150),
    )
    return SimpleNamespace(
        instrument=live,
        comm=SimpleNamespace(size=1),
        interp_projection=False,
        photon_noise=True,
        effective_duration=3,
        psd=None,
        sampling=Sized(**vars(pointing), length=len(pointing), date_obs=Time([pointing.start])),
        scene=Sized(
            length=12288,
            nside=32,
            kind="IQU",
            absolute=False,
            temperature=2.7255,
            atmosphere=SimpleNamespace(transmission=1.0),
        ),
    )


def test_a_live_acquisition_directly_and_through_the_export(tmp_path):
    taus = tuple(np.linspace(0.005, 0.02, 62))
    scan = {"astrometry": "qubicsoft", "period_s": 0.01, "pointings": 40}
    original = make_acquisition(4, instrument={"tau_s": taus}, scan=scan)
    live, sky = imitate_qubicsoft(original, closed=16), random_sky(original)
    expected = 0.75 * original.operator()(sky).numpy()
    export(live, tmp_path / "out", expected)
    settings = qubicml.read_settings(tmp_path / "out" / "settings.dict")
    exported = qubicml.Acquisition(
        settings, qubicml.read_pointing(tmp_path / "out" / "pointing.h5", settings)
    )
    for acquisition in (qubicml.from_qubicsoft(live), exported):
        assert relative_error(acquisition.operator()(sky), expected) < 1e-12
        assert (
            relative_error(
                qubicml.NoiseModel.of(acquisition).sigma, qubicml.NoiseModel.of(original).sigma
            )
            < 1e-12
        )
    assert np.array_equal(
        qubicml.import_timelines(tmp_path / "out" / "tod.h5", exported).tod[0], expected
    )
