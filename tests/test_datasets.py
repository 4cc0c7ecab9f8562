"""Many observations make one map, however they are held, with its χ² and its null maps."""

import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
from astropy.io import fits
from conftest import from_reference, make_acquisition, random_sky, relative_error
from test_scale import BIN, difference, memory_for, mpiexec

import qubicml
from qubicml import Status
from qubicml.data.observation_file import ObservationFile

SWEEPS = {"kind": "sweep", "period_s": 2, "duration_h": 0.3, "azimuth_range_deg": 30, "seed": 0}


def night(number, every=4, **sections):
    """One field, with each night's own pointing and noise."""
    scan = {"start": f"2016-01-0{number + 1}", "seed": number, "pointings": 540, "period_s": 2}
    own = {"sky": {"nside": 16}, "scan": scan, "noise": {"years": 30 / (1 + number) ** 2}}
    return make_acquisition(every, **own | sections)


SKY = random_sky(night(0))


def observed(acquisition, seed):
    return qubicml.observe(acquisition, SKY, presmoothed=True, seed=seed)


@pytest.fixture(scope="module")
def nights():
    """The second has its own flags, the third its detectors, and the fourth its constants."""
    acquisitions = night(0), night(1), night(2, 3), night(3).with_constants(gain=1.3, tau=2)
    nights = [observed(acquisition, seed) for seed, acquisition in enumerate(acquisitions)]
    flags = np.random.default_rng(0).random(nights[1].tod.shape) < 0.1
    nights[1] = qubicml.Observation.from_timelines(night(1), nights[1].tod + 1e-12 * flags, flags)
    return nights


@pytest.fixture(scope="module")
def paths(nights, tmp_path_factory):
    paths = [tmp_path_factory.mktemp("nights") / f"night_{number}.h5" for number in range(4)]
    for path, observation in zip(paths, nights, strict=True):
        qubicml.write_observation(path, observation)
    return paths


@pytest.fixture(scope="module")
def joint(nights):
    return qubicml.reconstruct(nights)


def on_patch(values, maps):
    return values[0][:, maps.patch[0]]


def assert_holds(path, maps, limit=1e-5):
    stored = qubicml.read_maps(path)
    assert relative_error(on_patch(stored.sky, maps), on_patch(maps.sky, maps)) < limit
    assert stored.chi_squared.reduced == pytest.approx(maps.chi_squared.reduced, rel=10 * limit)


def test_the_joint_map_is_the_weighted_solution_of_all(nights, joint):
    chains = [x.acquisition.operator() for x in nights]
    seen = qubicml.Embedding(chains[0].input_space, joint.pixels)
    weights = qubicml.BlockDiagonal(*(x.noise.weights(x.acquisition, x.valid) for x in nights))
    stacked = qubicml.NormalEquations(qubicml.BlockColumn(*chains) @ seen, weights)
    precondition = qubicml.TwoLevel(qubicml.map_equations(qubicml.Dataset(nights)))
    solver = qubicml.ConjugateGradient(stacked, precondition, qubicml.Stopping(1e-6))
    best = seen(solver.solve([x.tod[0].astype(float) for x in nights]).sky).numpy()
    assert joint.status is Status.CONVERGED
    assert on_patch((joint.sky - best) / joint.sigma, joint).std() < 0.3
    assert on_patch((joint.sky - SKY) / joint.sigma, joint).std() == pytest.approx(1, abs=0.15)
    seconds = sum(2 * (x.tod.size - x.flagged) for x in nights)
    assert joint.coverage.sum() == pytest.approx(seconds)


def test_chi_squared_is_that_of_each_detectors_residuals(nights, joint):
    goodness, sky = joint.chi_squared, joint.whole_sky(joint.sky_seen, 0)[0]
    for observation, sums in zip(nights, goodness.sums, strict=True):
        residuals = observation.tod - observation.acquisition.operator()(sky).numpy()
        residuals *= 1 if observation.valid is None else observation.valid
        expected = np.square(residuals / observation.noise.sigma[..., None]).sum(-1)
        np.testing.assert_allclose(sums, expected, rtol=1e-3)
    assert [goodness.reduced, *goodness.by_file.values()] == pytest.approx([1] * 5, abs=0.03)


@pytest.mark.slow
def test_files_in_chunks_and_on_two_ranks_give_the_same_map(nights, paths, joint, tmp_path):
    dataset = qubicml.Dataset(paths, memory := memory_for(nights[0].acquisition, 400))
    assert not dataset.resident and len(dataset.chunks) > 6
    chunked = qubicml.reconstruct(dataset, splits=["time"])
    assert difference(chunked, joint) < 1e-5
    assert chunked.chi_squared.reduced == pytest.approx(joint.chi_squared.reduced, rel=1e-5)

    output, saved = tmp_path / "maps.fits", tmp_path / "network.h5"
    options = "--memory", memory, "--split", "time", "--save-network", saved, "-o", output
    done = mpiexec("-n", 2, BIN / "qubicml", "reconstruct", *paths, *options)
    assert done.returncode == 0 and done.stdout.count("converged") == 1, done.stderr
    assert_holds(output, joint)
    assert_holds(tmp_path / "maps.time_2.fits", chunked.splits["time"].second, 1e-4)
    again = qubicml.load_network(saved, dataset=qubicml.Dataset(nights)).reconstruct()
    assert difference(again, joint) < 1e-5 and again.noise_passes == 0


def test_a_saved_set_up_serves_other_timelines_but_not_other_scans(nights, paths, tmp_path):
    qubicml.save_network(tmp_path / "all.h5", qubicml.network_for(qubicml.Dataset(paths)))
    others = qubicml.Dataset([observed(x.acquisition, 9 + n) for n, x in enumerate(nights)])
    maps = qubicml.load_network(tmp_path / "all.h5", dataset=others).reconstruct()
    assert difference(maps, qubicml.reconstruct(others)) < 1e-5 and maps.noise_passes  # new flags
    with pytest.raises(qubicml.InputError, match="another scan than that of .*night_3.h5"):
        qubicml.load_network(tmp_path / "all.h5", dataset=qubicml.Dataset(paths[::-1]))
    with pytest.raises(qubicml.InputError, match="give load_network that dataset"):
        qubicml.load_network(tmp_path / "all.h5")


def test_a_network_of_one_scan_works_in_chunks(nights, paths, run):
    options = "--network", "n", "--memory", memory_for(nights[1].acquisition, 300)
    assert run("reconstruct", paths[1], "--form", "paper", "--save-network", "n", "-o", "a")[0] == 0
    assert run("reconstruct", paths[1], *options, "-o", "b")[0] == 0
    assert_holds("b", qubicml.load_network("n").reconstruct(nights[1]), 1e-4)


def test_the_minimum_error_form_learns_on_many_files(nights, joint):
    dataset, sky = qubicml.Dataset(nights[2:]), qubicml.simulate_sky(16, seed=5)
    maker = qubicml.network_for(dataset, "minimum-error")
    others = [qubicml.observe(x.acquisition, sky, seed=n) for n, x in enumerate(nights[2:])]
    truth = qubicml.expected_maps(nights[2].acquisition, sky)
    filtered, plain = (
        qubicml.rms_error(x.sky, truth, x.patch)
        for x in (maker.reconstruct(others), qubicml.reconstruct(others))
    )
    assert filtered[0, 1] < plain[0, 1] / 2


def test_each_files_noise_is_estimated_by_itself(nights):
    maker = qubicml.MapMaker([replace(x, noise=None) for x in nights[:3]] + nights[3:])
    pairs = zip(maker.dataset.noise, nights, strict=True)
    ratios = [np.median(found.sigma / night.noise.sigma) for found, night in pairs]
    assert ratios == pytest.approx([1] * 4, abs=0.05)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sky": {"nside": 8}}, "its sky.nside is 8, not 16"),
        ({"sky": {"nside": 16, "stokes": "I"}}, "its sky.stokes is 'I'"),
        ({"instrument": {"config": "FI"}}, "its resolution in degrees is 0.3927, not 0.93"),
        ({"instrument": {"frequency_ghz": 140}}, "its frequency in GHz is 140, not 150"),
        ({"noise": {"detector_nep": 0, "photon": False}}, "zero noise"),
        (None, "same timelines"),
    ],
)
def test_files_that_cannot_be_joined_are_named(paths, run, changes, cause):
    if changes:
        other = night(4, **changes)
        qubicml.write_observation("odd.h5", qubicml.observe(other, random_sky(other), seed=0))
    else:
        shutil.copy(paths[2], "odd.h5")
    status, output = run("reconstruct", *paths, "odd.h5", "-o", "maps.fits")
    assert status == 1 and output.startswith("error: odd.h5") and cause in output


def test_files_that_overlap_in_part_are_refused(nights):
    def part(start, stop):
        acquisition = nights[0].acquisition.part(start, stop)
        return qubicml.Observation.from_timelines(acquisition, nights[0].tod[..., start:stop])

    assert len(qubicml.Dataset([part(0, 300), part(300, 540), observed(night(0), 7)])) == 3
    with pytest.raises(qubicml.InputError, match="observation 1 holds some of the same"):
        qubicml.Dataset([part(299, 540), part(0, 300)])


def test_one_file_that_does_not_fit_fails_the_map_by_name(nights, paths, run):
    shifted = replace(nights[2], tod=np.roll(nights[2].tod, 9, -1))
    qubicml.write_observation("späť.h5", shifted)
    status, output = run("reconstruct", *paths[:2], "späť.h5", "-o", "maps.fits")
    assert status == 3 and "does not fit the timelines of späť.h5" in output
    with fits.open("maps.fits") as file:
        assert file[1].header["STATUS"] == Status.MISFIT and file[1].header["CHI2"] > 1.1
        assert file[0].header["X2_2"] > 1.1 > file[0].header["X2_1"]
        assert file[0].header["OBS1"] == "night_1.h5" and file[0].data.shape == (3, 3, 1, 83)


def test_each_band_has_its_own_focal_planes_chi_squared(tmp_path):
    instrument = {"config": "FI", "type": "DB", "sub_bands": 2, "maps": 2}
    acquisition = make_acquisition(16, instrument=instrument, sky={"nside": 8})
    observation = qubicml.observe(acquisition, random_sky(acquisition), presmoothed=True, seed=0)
    observation.tod[1] += observation.noise.draw(acquisition, 1)[1]
    qubicml.write_maps(tmp_path / "maps.fits", qubicml.reconstruct(observation))
    stored = qubicml.read_maps(tmp_path / "maps.fits")
    assert [stored.chi_squared_of(band) for band in range(2)] == pytest.approx([1, 2], abs=0.05)


class TestSplits:
    NAMES = ("file", "time", "blocks", "detector", "direction", "plate")

    def test_they_cost_no_reading(self, nights, paths, monkeypatch):
        readings, read = [], ObservationFile.read
        monkeypatch.setattr(ObservationFile, "read", lambda *x: readings.append(0) or read(*x))
        memory, counts = memory_for(nights[2].acquisition, 700), []
        for splits in (), ["detector"]:
            qubicml.reconstruct_file(paths[:2], memory_gib=memory, splits=splits)
            counts.append(len(readings) - sum(counts))
        assert counts[0] == counts[1] == 3 * 2

    @pytest.mark.slow
    def test_null_maps_hold_their_noise(self, nights):
        maps = qubicml.reconstruct(nights, splits=self.NAMES)
        for split in maps.splits.values():
            assert split.chi_squared.mean() == pytest.approx(1, abs=0.3)
            halves = split.first.coverage.sum(), split.second.coverage.sum()
            assert sum(halves) == pytest.approx(maps.coverage.sum())
            assert halves[0] / sum(halves) == pytest.approx(0.5, abs=0.1)

    @pytest.mark.parametrize("tau", [0.08, 3])
    def test_the_tail_of_the_lag_solves_no_pixel_of_the_other_half(self, tau):
        acquisition = night(0, scan=SWEEPS | {"duration_h": 0.1}).with_constants(tau=tau)
        maps = qubicml.reconstruct(observed(acquisition, 0), splits=["direction"])
        split = maps.splits["direction"]
        assert split.first.status is split.second.status is Status.CONVERGED
        assert split.chi_squared.mean() == pytest.approx(1, abs=0.3)

    def test_a_lag_that_is_not_modelled_shows_between_the_directions(self):
        nominal = night(0, 1, scan=SWEEPS, noise={"years": 3})
        observation = replace(observed(nominal.with_constants(tau=1.2), 0), acquisition=nominal)
        splits = qubicml.reconstruct(observation, splits=["direction", "detector"]).splits
        assert splits["direction"].chi_squared[0, 0] > 2 > splits["detector"].chi_squared[0, 0]

    @pytest.mark.parametrize(("name", "cause"), [("file", "two observations"), ("x", "they are")])
    def test_refusals(self, paths, run, name, cause):
        status, output = run("reconstruct", paths[0], "--split", name, "-o", "maps.fits")
        assert status == 1 and cause in output


class TestBatch:
    def test_each_file_has_its_own_estimated_noise(self, run):
        acquisition = night(0, noise={"years": 30, "estimate": True})
        quiet, loud = observed(acquisition, 0), observed(acquisition, 1)
        loud.tod[...] += 5 * qubicml.NoiseModel.of(acquisition).draw(acquisition, 2)
        for name, observation in ("quiet.h5", quiet), ("loud.h5", loud):
            qubicml.write_observation(name, observation)
        assert run("batch", "quiet.h5", "loud.h5", "-o", "maps")[0] == 0
        alone, stored = qubicml.reconstruct(loud), qubicml.read_maps("maps/loud.fits")
        assert relative_error(on_patch(stored.sigma, alone), on_patch(alone.sigma, alone)) < 1e-4

    def test_odd_files_are_named_and_the_others_are_written(self, nights, paths, run, tmp_path):
        acquisition, good = nights[0].acquisition, [f"{number}.h5" for number in range(5)]
        for seed, name in enumerate([*good, "empty.h5"]):
            qubicml.write_observation(name, observed(acquisition, seed))
        with h5py.File("empty.h5", "a") as file:
            file["tod"][...] = np.nan
        files = paths[1], *good[:2], "lost.h5", "empty.h5", *good[2:]
        status, output = run("batch", *files, "--memory", memory_for(acquisition, 300), "-o", "out")
        assert status == 1 and all(x in output for x in ("night_1.h5", "lost.h5", "empty.h5"))
        assert sorted(x.stem for x in (tmp_path / "out").iterdir()) == list("01234")
        assert_holds("out/3.fits", qubicml.reconstruct(observed(acquisition, 3)))

    def test_the_library_gives_the_maps_before_an_odd_one(self, nights):
        maps = qubicml.network_for(nights[0]).reconstruct_many([nights[0], nights[0], nights[1]])
        assert next(maps).status is next(maps).status is Status.CONVERGED
        with pytest.raises(qubicml.InputError, match="item 2 of the batch.*another scan"):
            next(maps)


@pytest.mark.parametrize("shape", [(1, 62, 540), (62, 540), (-1,)])
def test_an_import_in_chunks_is_the_import_in_memory(nights, tmp_path, shape):
    tod, acquisition = nights[0].tod.copy(), nights[0].acquisition
    tod[0, 3], tod[0, 5, 100:300] = 2e-18, np.nan
    with h5py.File(tmp_path / "tod.h5", "w") as file:
        file.update(tod=tod.reshape(shape), flags=np.arange(540) % 50 == 0)
    whole = qubicml.import_timelines(tmp_path / "tod.h5", acquisition)
    limit = 0.45 + (540 * 300 + 100 * 62 * 16) / 2**30  # a hundred samples at once
    count = qubicml.import_to_file(
        tmp_path / "o", tmp_path / "tod.h5", acquisition, memory_gib=limit
    )
    stored = qubicml.read_observation(tmp_path / "o")
    assert count == whole.flagged == stored.flagged and np.array_equal(stored.tod, whole.tod)


def test_qubicsofts_timelines_in_three_files_give_its_map(reference, run):
    folder = reference / "fi150_mapmaking"
    whole = qubicml.import_timelines(folder / "tod.h5", from_reference(folder))
    for number, (start, stop) in enumerate([(0, 700), (700, 1900), (1900, 3000)]):
        acquisition, tod = whole.acquisition.part(start, stop), whole.tod[..., start:stop]
        qubicml.write_observation(f"{number}.h5", replace(whole, acquisition=acquisition, tod=tod))
    assert run("reconstruct", "0.h5", "1.h5", "2.h5", "-o", "maps.fits")[0] == 0
    with h5py.File(folder / "expected.h5") as expected:
        coverage, theirs = expected["coverage_s"][()][None], expected["pcg_map"][()]
    sky, patch = qubicml.read_sky(folder / "sky_0.fits"), coverage > 0.1 * coverage.max()
    ours, noise = qubicml.read_maps("maps.fits").sky, qubicml.rms_error(theirs, sky, patch)
    assert (qubicml.rms_error(ours, theirs, patch) < 0.3 * noise).all()
    np.testing.assert_allclose(qubicml.rms_error(ours, sky, patch), noise, rtol=0.02)
