"""Timelines with real detectors' faults give the clean data's map, and say what was done."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from astropy.io import fits
from conftest import make_acquisition, random_sky
from ducc0.healpix import Healpix_Base
from typer.testing import CliRunner

import qubicml
from inverses.solvers.stopping import TEMPLATE_CAUTION
from operators.noise.templates import ScanWeights, TemplateWeights
from qubicml.cli import app
from qubicml.data.baselines import Templates
from qubicml.data.faults import Faults

EVERYTHING = {"offset": 1000, "drift": 100, "sweep_synchronous": 30, "glitches": 1, "jumps": 0.2}
EVERYTHING |= dict.fromkeys(["dead", "stuck", "saturated", "noisy", "inverted"], 0.01)
SWEEPS = {
    "kind": "sweep",
    "period_s": 0.1,
    "start": "2023-10-05 00:00:00",
    "duration_h": 100 / 3600,
    "scans": 2,
    "gap_s": 3600,
    "azimuth_speed_deg_s": 2,
    "pitch_speed_deg_s": 1,
    "plate": "spinning",
    "plate_frequency_hz": 0.7,
}


def job(every=2, scan=None, noise=None, **sections):
    scan, noise = scan or {"pointings": 400}, {"years": 300} | (noise or {})
    return make_acquisition(every, sky={"nside": 16}, scan=scan, noise=noise, **sections)


def observed(acquisition, sky=None):
    sky = random_sky(acquisition) if sky is None else sky
    return qubicml.observe(acquisition, sky, presmoothed=True, seed=1)


def spoiled(observation, spoil, flags=None):
    """With `spoil(tod, sigma)` applied to its one focal plane."""
    tod, acquisition = observation.tod.copy(), observation.acquisition
    spoil(tod[0], qubicml.NoiseModel.of(acquisition).sigma[0, :, None])
    return qubicml.Observation.from_timelines(acquisition, tod, flags)


def distance(maps, sky):
    """The RMS of (map − sky)/σ on the patch, in I and in Q/U."""
    errors = (maps.sky[0] - sky)[:, maps.patch[0]]
    errors[0] -= errors[0].mean() * maps.cuts.zero_level_lost[0]
    pulls = errors / maps.sigma[0][:, maps.patch[0]]
    return np.sqrt([np.mean(pulls[0] ** 2), np.mean(pulls[1:] ** 2)])


@pytest.fixture(scope="module")
def sound():
    observation = observed(job())
    return observation, qubicml.reconstruct(observation)


def add(values):
    return lambda tod, sigma: np.add(tod, values * sigma, out=tod)


def in_row(row, values):
    return add((np.arange(124) == row)[:, None] * values)


def scale(row, factor):
    return lambda tod, sigma: np.multiply(tod[row], factor, out=tod[row])


TIME, NORMAL = np.arange(400), np.random.default_rng(0).standard_normal((124, 400))
FAULTS = {
    "offsets": (add(1000 * NORMAL[:, :1]), "zero level of I is lost"),
    "huge offsets": (add(1e5 * NORMAL[:, :1]), "zero level of I is lost"),
    "drifts": (add(100 * np.sin(TIME / 50 + 9 * NORMAL[:, :1])), "drifts to degree"),
    "glitch": (in_row(7, 1e5 * (TIME == 150)), "glitches: 1"),
    "jump": (in_row(7, 1e4 * (TIME > 150)), "jumps: 1"),
    "noisy": (in_row(7, 1000 * NORMAL[0]), "noisy detectors (1): 7"),
    "scaled": (scale(7, 1000), "miscalibrated detectors (1): 7"),
    "inverted": (scale(7, -1), "inverted detectors (1): 7"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_gives_the_clean_map_and_is_named(sound, name):
    (observation, clean), (spoil, words) = sound, FAULTS[name]
    faulty = spoiled(observation, spoil)
    before = faulty.tod.copy()
    maps = qubicml.reconstruct(faulty)
    assert maps.status is qubicml.Status.CONVERGED and words in str(maps.cuts)
    assert maps.cuts.zero_level_lost == (name.endswith(("offsets", "drifts")),)
    assert float(maps.chi_squared) == pytest.approx(1, abs=0.03)
    # What is marginalised takes some of the large scales in I, and their noise, with it.
    assert (distance(maps, clean.sky[0]) < [0.6, 0.25]).all() and maps.cuts.share < 0.01
    np.testing.assert_array_equal(faulty.tod, before)


def test_offsets_too_small_to_move_the_map_leave_its_zero_level(sound):
    observation = observed(sound[0].acquisition, sky := random_sky(job()) + 500 * np.eye(3, 1))
    maps = qubicml.reconstruct(spoiled(observation, add(0.2 * NORMAL[:, :1])))
    assert maps.cuts.templates == (1, 0) and maps.cuts.zero_level_lost == (False,)
    assert distance(maps, sky) == pytest.approx(1, abs=0.3)


def test_clean_data_are_left_alone(sound):
    observation, maps = sound
    untouched = qubicml.reconstruct(qubicml.Dataset(observation, clean=False))
    assert not maps.cuts and np.array_equal(maps.sky, untouched.sky)
    estimated = qubicml.network_for(observation, estimate=True)
    assert not estimated.noise.correlated and not estimated.reconstruct(observation).cuts


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tod, sigma: np.copyto(tod, np.roll(tod, 1, -1)),
        lambda tod, sigma: np.multiply(tod, 2, out=tod),
        lambda tod, sigma: np.multiply(tod, 1 + 0.1 * NORMAL[:, :1], out=tod),
    ],
    ids=["shifted", "rescaled", "gain scatter"],
)
def test_a_wrong_model_is_not_cleaned_away(sound, spoil):
    maps = qubicml.reconstruct(spoiled(sound[0], spoil))
    assert maps.status is qubicml.Status.MISFIT and not maps.cuts


def test_unstated_drifts_on_random_pointings_are_weighted():
    drifting = observed(job(noise={"knee_hz": 0.2, "slope": 1.5}))
    maps = qubicml.reconstruct(replace(drifting, noise=drifting.noise.white()))
    assert maps.status is qubicml.Status.CONVERGED and "weighted by the noise" in str(maps.cuts)


def test_a_wrong_time_constant_on_sweeps_is_not_taken_for_drifts():
    slow = observed(job(8, SWEEPS, instrument={"tau_s": 0.3}))
    claimed = replace(slow, acquisition=slow.acquisition.with_constants(tau=0.01))
    assert qubicml.reconstruct(claimed).status is qubicml.Status.MISFIT


@pytest.mark.parametrize(("tau", "scatter"), [(0.016, 0.1), (0.05, 0)])
def test_a_miscalibration_that_the_lag_makes_red_is_not_taken_for_drifts(tau, scatter):
    nominal = job(scan={"pointings": 200, "period_s": 0.0064}, noise={"years": 3000})
    true = nominal.with_constants(tau=tau, gain=1 + scatter * NORMAL[:, 0])
    maps = qubicml.reconstruct(replace(observed(true), acquisition=nominal))
    assert maps.status is qubicml.Status.MISFIT and not maps.cuts


@pytest.mark.parametrize(
    ("blind", "estimate"), [(False, False), pytest.param(True, True, marks=pytest.mark.slow)]
)
def test_a_fit_cleans_its_timelines_and_keeps_the_gains_that_it_measures(blind, estimate):
    scan, gains = {"pointings": 400, "period_s": 0.0064}, 1 + 0.1 * NORMAL[:, 0]
    gains[3] = 1.6
    faults = {"offset": 1000, "drift": 100, "glitches": 0.2, "jumps": 0.1, "noisy": 0.001}
    true = job(scan=scan, faults=faults).with_constants(tau=0.014, gain=gains)
    nominal = job(scan=scan, noise={"estimate": estimate})
    observation = qubicml.Observation.from_timelines(nominal, observed(true).tod)
    sky = None if blind else random_sky(nominal)
    fit = qubicml.calibrate(observation, ["tau", "gain:detector"], sky, presmoothed=True)
    (noisy,) = np.flatnonzero(Faults(true, 1).broken["noisy"])
    assert fit.cuts.detectors == {"noisy": [(0, 0, noisy)]} and not fit.warnings
    assert fit["tau"].value == pytest.approx(0.014, abs=4 * fit["tau"].sigma)
    found, sigma = fit["gain"].value, fit["gain"].sigma
    expected = gains * (np.nanmean(found / gains) if blind else 1)
    assert np.nanstd((found - expected) / sigma) == pytest.approx(1, abs=0.25)


def test_sweeps_with_every_fault_and_no_stated_noise():
    clean, faulty = (job(4, SWEEPS, {"estimate": True}, faults=x) for x in ({}, EVERYTHING))
    sky = random_sky(clean)
    best, maps = (qubicml.reconstruct(observed(x, sky)) for x in (clean, faulty))
    assert maps.status is qubicml.Status.CONVERGED and maps.cuts.templates[1] >= 3
    errors = [qubicml.rms_error(x.sky, sky, best.patch & maps.patch)[0, 1] for x in (best, maps)]
    assert errors[1] < 1.15 * errors[0] and (distance(maps, sky) < 1.5).all()
    named = {detector for found in maps.cuts.detectors.values() for *_, detector in found}
    assert named == set(np.flatnonzero(sum(Faults(faulty, 1).broken.values())))


def test_most_detectors_stuck():
    acquisition = job(noise={"estimate": True})
    faulty = spoiled(observed(acquisition), lambda tod, sigma: tod[:75].fill(3e-18))
    maps = qubicml.reconstruct(faulty)
    assert len(maps.cuts.detectors["dead"]) == 75
    assert distance(maps, random_sky(acquisition)) == pytest.approx(1, abs=0.3)


def test_a_source_smaller_than_a_pixel_is_not_taken_for_glitches(sound):
    coarse = sound[0].acquisition
    fine = make_acquisition(2, sky={"nside": 32}, scan={"pointings": 400}, noise={"years": 300})
    sky, centre = np.zeros(fine.sky_space.shape), sound[1].coverage[0].argmax()
    inside = Healpix_Base(32, "RING").nest2ring(
        4 * Healpix_Base(16, "RING").ring2nest(np.array([centre]))
    )
    sky[0, inside] = 1e4
    source = qubicml.observe(fine, sky, noiseless=True, presmoothed=True).tod
    observation = qubicml.Observation.from_timelines(coarse, sound[0].tod + source)
    glitchy = spoiled(observation, FAULTS["glitch"][0])
    cuts = qubicml.reconstruct(glitchy).cuts
    assert cuts.events["glitches"] == 1 and cuts.samples < 10 and cuts.templates == (0, 0)


def test_a_bright_source_keeps_its_flux(sound):
    acquisition, centre = job(noise={"estimate": True}), sound[1].coverage[0].argmax()
    sky = random_sky(acquisition)
    sky[0, centre] = 1e4
    maps = qubicml.reconstruct(observed(acquisition, sky))
    assert maps.status is qubicml.Status.CONVERGED and not maps.cuts
    assert maps.sky[0, 0, centre] == pytest.approx(1e4, rel=0.01)


def test_a_glitch_on_a_bright_source_is_cut(sound):
    acquisition, sky = sound[0].acquisition, random_sky(sound[0].acquisition)
    sky[0, sound[1].coverage[0].argmax()] = 1e4
    observation = observed(acquisition, sky)
    tod = observation.tod.copy()
    tod.flat[tod.argmax()] *= 2
    maps = qubicml.reconstruct(replace(observation, tod=tod))
    assert maps.cuts.events["glitches"] == 1 and maps.cuts.samples < 10


def test_a_jump_on_a_bright_source_is_taken_out():
    acquisition = job(8, SWEEPS)
    sky = random_sky(acquisition)
    sky[0, qubicml.reconstruct(observed(acquisition)).coverage[0].argmax()] = 1e5
    observation = observed(acquisition, sky)
    row, sample = np.unravel_index(observation.tod[0].argmax(), observation.tod.shape[1:])
    tod = observation.tod.copy()
    tod[0, row, sample : (sample // 1000 + 1) * 1000] += tod.max() / 2
    maps = qubicml.reconstruct(replace(observation, tod=tod))
    assert maps.status is qubicml.Status.CONVERGED and set(maps.cuts.table["detector"]) == {row}


def test_a_bright_monopole(sound):
    observation, clean = sound
    monopole = np.array([[1e5], [0], [0]])
    maps = qubicml.reconstruct(observed(observation.acquisition, random_sky(job()) + monopole))
    assert not maps.cuts and (distance(maps, clean.sky[0] + monopole) < 0.2).all()


class TestNoiseOfEachScan:
    @pytest.fixture
    def observation(self):
        return observed(job(4, {"pointings": 300, "scans": 3, "gap_s": 99}, {"estimate": True}))

    def test_flagged_scans_do_not_count(self, observation):
        flagged = spoiled(observation, add(0), np.arange(900) >= 300)
        found, true = qubicml.estimate_noise(flagged), qubicml.NoiseModel.of(flagged.acquisition)
        assert not found.correlated and np.mean(found.sigma / true.sigma) == pytest.approx(
            1, abs=0.03
        )

    def test_a_noisier_scan_is_weighted_less(self, observation):
        extra = np.random.default_rng(0).standard_normal((62, 900)) * (np.arange(900) >= 600)
        dataset, cuts = qubicml.clean(spoiled(observation, add(8**0.5 * extra)))
        true = qubicml.NoiseModel.of(observation.acquisition).sigma
        levels = [np.mean((x.noise or dataset.noise[0]).sigma / true) for x in cuts.repairs[0]]
        assert levels == pytest.approx([1, 1, 3], rel=0.06) and not cuts.samples

    def test_a_focal_plane_may_be_wholly_flagged(self):
        instrument = {"config": "FI", "type": "DB", "sub_bands": 2, "maps": 2}
        acquisition = job(16, noise={"estimate": True}, instrument=instrument)
        tod, sky = observed(acquisition).tod, random_sky(acquisition)
        tod[1] = np.nan
        maps = qubicml.reconstruct(qubicml.Observation.from_timelines(acquisition, tod))
        assert not maps.patch[1].any() and distance(maps, sky[0]) == pytest.approx(1, abs=0.3)


def test_templates_are_marginalised_exactly():
    random, space = np.random.default_rng(0), qubicml.TimelineSpace(1, 30)
    templates, valid = random.standard_normal((30, 3)), random.random(30) > 0.2
    scan = ScanWeights(0, qubicml.WhiteWeights(space, 2.0, valid), templates)
    weights = TemplateWeights(space, 1.0, [scan])
    covariance = 4 * np.eye(30) + 1e7 * templates @ templates.T
    expected = np.zeros((30, 30))
    expected[np.ix_(valid, valid)] = np.linalg.inv(covariance[np.ix_(valid, valid)])
    np.testing.assert_allclose(weights(torch.eye(30).double()[:, None])[:, 0], expected, atol=1e-6)
    assert weights.count_valid() == valid.sum() - 3


def test_templates_do_not_slow_the_solve():
    acquisition = make_acquisition(8, scan=SWEEPS, noise={"years": 300})
    tod, pointing = observed(acquisition).tod[0], acquisition.pointing
    white, scans = qubicml.NoiseModel.of(acquisition), []
    for start, stop in (0, 1000), (1000, 2000):
        azimuth = pointing.azimuth[start:stop]
        basis = replace(Templates.most_for(azimuth), in_time=10, in_azimuth=3).at(azimuth)
        scans.append(ScanWeights(start, white.weights(acquisition.part(start, stop)), basis))

    def passes(weights):
        equations = qubicml.MapEquations(acquisition.operator(), weights)
        # To the same eᵀAe, of which the default stop allows less under templates.
        share = 0.06 / (TEMPLATE_CAUTION if equations.has_templates else 1)
        stopping = qubicml.Stopping(noise_share=share)
        solver = qubicml.ConjugateGradient(equations, qubicml.TwoLevel(equations), stopping)
        return solver.solve(tod).passes

    blind = TemplateWeights(acquisition.timeline_space, white.sigma, scans)
    assert passes(blind) < 1.5 * passes(white.weights(acquisition))


def test_only_the_faulty_member_of_a_batch_is_cleaned(sound):
    observation, clean = sound
    faulty = spoiled(observation, FAULTS["jump"][0])
    first, second = qubicml.MapMaker(observation).reconstruct_many([observation, faulty])
    assert not first.cuts and second.cuts.events["jumps"] == 1
    assert (distance(second, clean.sky[0]) < 0.4).all()


def test_the_commands_report_and_store_the_cuts(tmp_path):
    acquisition = job(faults={"offset": 1000, "glitches": 0.1, "inverted": 0.001})
    path, output, sky = tmp_path / "obs.h5", tmp_path / "maps.fits", random_sky(acquisition)
    qubicml.observe_to_file(path, acquisition, sky, presmoothed=True, seed=1)
    np.testing.assert_array_equal(qubicml.read_observation(path).tod, observed(acquisition).tod)
    command = ["reconstruct", str(path), "-o", str(output), "--split", "time"]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0 and "inverted detectors (1)" in result.output
    with fits.open(output) as file:
        header, cuts = file[1].header, file["CUTS"].data
        assert (
            header["ZEROLEV"] == "lost" and header["NCUT"] == (cuts[:, 4] - cuts[:, 3]).sum() > 400
        )
    assert fits.getval(tmp_path / "maps.time_null.fits", "NULL_I", 1) < 1.6


def test_the_settings_can_turn_the_cleaning_off():
    maps = qubicml.reconstruct(observed(job(faults={"offset": 10}, cleaning={"enabled": False})))
    assert maps.status is qubicml.Status.MISFIT and not maps.cuts
