from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import h5py
import healpy
import numpy as np
import pytest
import torch
from astropy import units
from astropy.io import fits
from conftest import ROOT, make_acquisition, random_sky, relative_error
from hypothesis import given, strategies as st
from torch.nn.utils import parameters_to_vector

import cmbclean
import qubicml
from qubicml.atomic import replacing
from qubicml.data.simulation import smooth

STORED = ROOT / "tests" / "stored"


@pytest.fixture(scope="module")
def sky():
    return healpy.smoothing(np.random.default_rng(0).standard_normal((3, 3072)), fwhm=0.5, lmax=16)


def write_sky(path, values, unit="uK_CMB", **options):
    healpy.write_map(path, values, column_units=unit, dtype=float, overwrite=True, **options)
    return path


class TestSkyFiles:
    def test_one_sky_in_every_convention(self, tmp_path, sky):
        at_150 = units.thermodynamic_temperature(150 * units.GHz, 2.7255 * units.K)
        in_mjy = (sky * units.uK).to(units.MJy / units.sr, at_150)
        in_rj = in_mjy.to_value(units.mK, units.brightness_temperature(150 * units.GHz))
        equatorial = healpy.Rotator(coord="GC").rotate_map_alms(sky, use_pixel_weights=False)
        files = [
            write_sky(tmp_path / "nested.fits", healpy.reorder(sky, r2n=True), nest=True),
            write_sky(tmp_path / "kelvin.fits.gz", sky * 1e-6, "K_CMB"),
            write_sky(tmp_path / "wmap.fits", sky * 1e-3, "mK, thermodynamic"),
            write_sky(tmp_path / "flux.fits", in_mjy.value, "MJy/sr", extra_header=[("FREQ", 150)]),
            write_sky(tmp_path / "rj.fits", in_rj, "mK_RJ", extra_header=[("FREQ", "150 GHz")]),
            write_sky(
                tmp_path / "iau.fits", sky * [[1], [1], [-1]], extra_header=[("POLCCONV", "IAU")]
            ),
            write_sky(tmp_path / "equatorial.fits", equatorial, coord="C"),
            write_sky(tmp_path / "partial.fits", sky, partial=True),
            write_sky(tmp_path / "finer.fits", healpy.ud_grade(sky, 32)),
        ]
        for path in files:
            assert relative_error(qubicml.read_sky(path, 16)[1:], sky[1:]) < (
                5e-3 if "equatorial" in path.name else 1e-6
            ), path.name

    @given(
        ordering=st.sampled_from(["RING", "NESTED", "NEST", "nested"]),
        unit=st.sampled_from([("K_CMB", 1e6), ("mK", 1e3), ("muK", 1), ("Kcmb", 1e6)]),
        convention=st.sampled_from(
            [("POLCCONV", "COSMO"), ("POLCCONV", "iau"), ("POLCONV", "IAU")]
        ),
        marker=st.sampled_from([qubicml.UNSEEN, np.nan, np.inf, -9999]),
        name=st.sampled_from(["sky.fits", "sky.fits.gz", "my sky.FIT"]),
    )
    def test_conventions_combine(self, tmp_path_factory, ordering, unit, convention, marker, name):
        sky, path = np.arange(1.0, 145).reshape(3, 48), tmp_path_factory.mktemp("sky") / name
        stored = sky / unit[1] * [[1], [1], [1 if convention[1] == "COSMO" else -1]]
        stored[:, 5], sky[:, 5] = marker, np.nan
        stored = stored if ordering == "RING" else stored[:, healpy.nest2ring(2, np.arange(48))]
        keys = [("ORDERING", ordering), ("BAD_DATA", -9999), convention]
        found = qubicml.read_sky(write_sky(path, stored, unit[0], extra_header=keys))
        np.testing.assert_allclose(found, sky)

    @pytest.mark.parametrize("key", ["ORDERING", "COORDSYS", "POLCCONV"])
    def test_an_unknown_convention_is_not_guessed(self, tmp_path, sky, key):
        with pytest.raises(qubicml.InputError, match=f"{key} is 'other'"):
            qubicml.read_sky(write_sky(tmp_path / "a.fits", sky, extra_header=[(key, "other")]))

    def test_a_mask_of_any_type_degrades_to_one_result(self, tmp_path):
        kept = np.random.default_rng(0).random(3072) < 0.6
        expected = healpy.reorder(kept.reshape(-1, 16).sum(1) > 8, n2r=True)
        for number, mask in enumerate([kept, kept * np.uint8(1), kept * np.uint8(255), kept * 1.0]):
            healpy.write_map(tmp_path / f"{number}.fits", mask, nest=True, dtype=mask.dtype)
            assert np.array_equal(qubicml.read_mask(tmp_path / f"{number}.fits", 4), expected)

    def test_intensity_with_hits_is_unpolarised(self, tmp_path, sky):
        path = write_sky(
            tmp_path / "a.fits", sky[:2], ["uK", "counts"], column_names=["TEMPERATURE", "N_OBS"]
        )
        np.testing.assert_array_equal(qubicml.read_sky(path), sky * [[1], [0], [0]])

    def test_a_hole_does_not_smooth_an_equatorial_map(self, tmp_path):
        sky = np.random.default_rng(0).standard_normal((3, 12288))
        sky = healpy.smoothing(sky, fwhm=0, lmax=64)
        whole = qubicml.read_sky(write_sky(tmp_path / "a.fits", sky, coord="C"))
        sky[:, 5000] = qubicml.UNSEEN
        holed = qubicml.read_sky(write_sky(tmp_path / "a.fits", sky, coord="C"))
        turned = healpy.Rotator(coord="CG")(healpy.pix2vec(32, 5000))
        assert np.isnan(holed[:, healpy.vec2pix(32, *turned)]).all()
        assert np.isnan(holed[0]).sum() < 8
        kept = healpy.anafast(np.nan_to_num(holed))[:3, 60:65] / healpy.anafast(whole)[:3, 60:65]
        assert kept == pytest.approx(1, abs=0.01)

    def test_the_older_key_for_the_frame(self, tmp_path, sky):
        older, usual = ([(key, "C")] for key in ("COORD", "COORDSYS"))
        found, expected = (
            qubicml.read_sky(write_sky(tmp_path / "a.fits", sky, extra_header=keys))
            for keys in (older, usual)
        )
        assert np.array_equal(found, expected) and relative_error(found, sky) > 0.5
        with pytest.raises(qubicml.InputError, match="different frames"):
            qubicml.read_sky(write_sky(tmp_path / "a.fits", sky, coord="G", extra_header=older))

    def test_a_frequency_is_understood_or_refused(self, tmp_path):
        def read(*card, given=90):
            keys = [("FREQ", *card)] if card else []
            path = write_sky(tmp_path / "a.fits", np.ones(12), "uK_RJ", extra_header=keys)
            return qubicml.read_sky(path, frequency_ghz=given)[0, 0]

        for card in [353], [353e9], ["3.53e11 Hz"], ["353000 MHz"], [353e3, "[MHz]"]:
            assert read(*card) == pytest.approx(12.905, rel=1e-3), card
        assert read("K-band") == read()
        with pytest.raises(qubicml.InputError, match="FREQ is 353000"):
            read(353e3)
        with pytest.raises(qubicml.InputError, match="in GHz"):
            read(given=150e9)

    def test_columns_are_polarisation_only_by_their_names(self, tmp_path, sky):
        def read(names):
            return qubicml.read_sky(write_sky(tmp_path / "a.fits", sky, column_names=names.split()))

        for names in "I_ML I_MEAN I_RMS", "I_STOKES I_HM1 I_HM2":
            assert np.array_equal(read(names), sky * [[1], [0], [0]])
        for names in "I_ML Q_ML U_ML", "MAP1 MAP2 MAP3", "TEMP POLQ POLU":
            assert np.array_equal(read(names), sky)
        with pytest.raises(qubicml.InputError, match="may or may not be"):
            read("CMB DUST SYNC")

    @pytest.mark.parametrize("frequency", [150, 220])
    def test_a_wide_band_comes_back_from_other_units(self, tmp_path, frequency):
        instrument = {"config": "FI", "type": "MB", "sub_bands": 8, "frequency_ghz": frequency}
        (band,) = make_acquisition(16, instrument=instrument).map_bands()
        edges = [
            ("FREQ", band.frequency_ghz),
            ("FREQMIN", band.low_ghz),
            ("FREQMAX", band.high_ghz),
        ]
        own = [("TO_MJYSR", band.to_mjy_sr), ("TO_UKRJ", band.to_uk_rj)]
        for unit, (_, factor) in zip(("MJy/sr", "uK_RJ"), own, strict=True):
            for keys, tolerance in (edges + own, 1e-9), (edges, 1e-3):
                path = write_sky(
                    tmp_path / "a.fits", np.full(12, 100 * factor), unit, extra_header=keys
                )
                assert qubicml.read_sky(path)[0] == pytest.approx(100, rel=tolerance)

    @pytest.mark.parametrize("band", [100, 143, 217, 353])
    def test_plancks_intensities_go_through_its_bandpass(self, shared, tmp_path, band):
        def mjy_sr_per_uk(nu):
            at = units.thermodynamic_temperature(nu * units.GHz, 2.7255 * units.K)
            return units.uK.to(units.MJy / units.sr, 1, at)

        nu, response = np.loadtxt(
            shared / f"sky/planck_bandpasses/HFI_BANDPASS_F{band}_reformat.txt"
        ).T
        nu, response = (x[(nu > band / 2) & (nu < 2 * band)] for x in (nu, response))
        # Planck quotes the intensity at the band's name, for a source with νI_ν constant.
        plancks = np.trapezoid(response * mjy_sr_per_uk(nu), nu) / np.trapezoid(
            response * band / nu, nu
        )
        for keys, value in ([], plancks), ([("TELESCOP", "ACT")], mjy_sr_per_uk(band)):
            path = write_sky(tmp_path / "a.fits", np.full(12, value), "MJy/sr", extra_header=keys)
            found = qubicml.read_sky(path, frequency_ghz=band)[0, 0]
            assert found == pytest.approx(1, abs=2e-4)

    def test_refusals(self, tmp_path, sky):
        bare = write_sky(tmp_path / "bare.fits", sky, None)
        np.testing.assert_allclose(qubicml.read_sky(bare, unit="mK"), 1e3 * sky)
        fits.BinTableHDU.from_columns([fits.Column("T", "E", "uK", array=np.ones(3000))]).writeto(
            tmp_path / "odd.fits"
        )
        (tmp_path / "cut.fits").write_bytes(bare.read_bytes()[:20_000])
        causes = {
            bare: "--unit",
            tmp_path / "odd.fits": "3000 values",
            tmp_path / "cut.fits": "truncated",
            tmp_path / "none.fits": "no such file",
            write_sky(tmp_path / "rj.fits", sky, "K_RJ"): "needs a frequency",
            write_sky(
                tmp_path / "qu.fits", sky[1:], column_names=["Q_STOKES", "U_STOKES"]
            ): "not I, Q and U",
            write_sky(tmp_path / "coarse.fits", sky): "16 is coarser than the 32",
        }
        for path, cause in causes.items():
            with pytest.raises(qubicml.InputError, match=f"{path.name}: .*{cause}"):
                qubicml.read_sky(path, 32)

    def test_holes_neither_spread_nor_pull_their_edges_down(self, small):
        sky = np.full((1, 1, 12288), 5.0)
        sky[..., :3000] = np.nan
        smoothed = smooth(sky, 32, 0.1)
        np.testing.assert_allclose(smoothed, sky)
        holed = random_sky(small)
        holed[0, small.table.pixels[:4]] = qubicml.UNSEEN
        with pytest.raises(qubicml.InputError, match="no value in 4 of"):
            qubicml.observe(small, holed)


def test_pointing_as_qubicsofts_scheduler_writes_it(tmp_path):
    with h5py.File(tmp_path / "p.h5", "w") as file:
        file.update(
            azimuth=[1, 2, 3], elevation=[-5, 50, 95], angle_hwp=[0, 15, 30], time=[0, 0.5, 1]
        )
        file.attrs.update(
            date_obs='"2023-10-05 03:00:00.000"', latitude=-20, longitude=3, fix_az=False
        )
    pointing = qubicml.read_pointing(tmp_path / "p.h5")
    assert (pointing.start, pointing.period, pointing.latitude) == (
        "2023-10-05 03:00:00.000",
        0.5,
        -20,
    )
    assert not pointing.pitch.any()
    with h5py.File(tmp_path / "p.h5", "a") as file:
        del file["azimuth"]
        file["azimuth"] = [np.nan] * 3
    with pytest.raises(qubicml.InputError, match="p.h5: azimuth has no value that is finite"):
        qubicml.read_pointing(tmp_path / "p.h5")


def test_maps_are_read_by_healpy(tmp_path):
    acquisition = make_acquisition(instrument={"type": "MB", "sub_bands": 2, "maps": 2})
    maps = qubicml.reconstruct(
        qubicml.observe(acquisition, random_sky(acquisition), presmoothed=True, seed=0)
    )
    qubicml.write_maps(tmp_path / "maps.fits", maps)
    for band in range(2):
        columns, header = healpy.read_map(tmp_path / "maps.fits", None, hdu=band + 1, h=True)
        expected = [*maps.sky[band], maps.coverage[band], *maps.sigma[band], maps.inseparable[band]]
        np.testing.assert_allclose(columns[:8], expected, rtol=1e-6)
        assert dict(header)["FWHM"] == pytest.approx(maps.bands[band].fwhm_deg)
    between = fits.getdata(tmp_path / "maps.fits", 1)["COV_Q_BAND1"].ravel()
    np.testing.assert_allclose(between, maps.band_covariance(1)[0, 1], rtol=1e-6)
    assert np.array_equal(
        np.isnan(qubicml.read_sky(tmp_path / "maps.fits", band=1)), maps.sky[1] == qubicml.UNSEEN
    )


@pytest.mark.parametrize("stokes", ["I", "IQU"])
def test_maps_are_read_back_as_they_were_written(tmp_path, stokes):
    bands = {"type": "MB", "sub_bands": 2, "maps": 2}
    acquisition = make_acquisition(8, instrument=bands, sky={"nside": 8, "stokes": stokes})
    tod = qubicml.observe(acquisition, random_sky(acquisition), presmoothed=True, seed=0).tod
    tod[0, 3], tod[0, 5, :200], tod[0, 7, 300] = 0, np.nan, 1e-12
    maps = qubicml.reconstruct(qubicml.Observation.from_timelines(acquisition, tod))
    transfer = qubicml.TransferFunction(np.array([2, 9, 24]), np.full((len(stokes), 2), 0.5))
    qubicml.write_maps(tmp_path / "maps.fits", maps := replace(maps, transfer=transfer))
    read = qubicml.read_maps(tmp_path / "maps.fits")
    for name in "sky", "sigma", "coverage", "patch", "inseparable", "frequencies":
        np.testing.assert_allclose(getattr(read, name), getattr(maps, name), rtol=1e-6)
    np.testing.assert_allclose(read.band_covariance(), maps.band_covariance(), rtol=1e-6)
    assert (read.status, read.passes, read.method) == (maps.status, maps.passes, maps.method)
    for name in "chi_squared", "cuts", "transfer":
        assert str(getattr(read, name)) == str(getattr(maps, name))
    assert read.cuts.samples and read.cuts.dead == [(0, 0, 3)]
    qubicml.write_maps(tmp_path / "again.fits", read)
    assert fits.FITSDiff(tmp_path / "maps.fits", tmp_path / "again.fits", rtol=1e-6).identical


@pytest.mark.parametrize("form", ["unbiased", "paper", "minimum-error"])
def test_a_saved_network_gives_the_same_maps(tmp_path, small, small_observation, form):
    prior = qubicml.external_prior(small, random_sky(small), 50.0)
    chain = small.operator()
    chain["T"].factor *= 0.9
    network = qubicml.Network(small, form, prior=prior, chain=chain)
    qubicml.save_network(tmp_path / "network.h5", network)
    qubicml.write_observation(tmp_path / "observation.h5", small_observation)
    loaded = qubicml.load_network(tmp_path / "network.h5")
    found = loaded.reconstruct(qubicml.read_observation(tmp_path / "observation.h5"))
    expected = network.reconstruct(small_observation)
    np.testing.assert_allclose(found.sky, expected.sky, rtol=1e-4, atol=1e-3)
    np.testing.assert_allclose(found.sigma, expected.sigma, rtol=1e-6)
    assert found.noise_passes == 0


def test_a_network_with_other_modules_needs_them_to_load(tmp_path, small):
    choice = {"B": qubicml.ContinuousBolometerInverse}
    qubicml.save_network(tmp_path / "network.h5", qubicml.Network(small, **choice))
    with pytest.raises(qubicml.InputError, match="ContinuousBolometerInverse"):
        qubicml.load_network(tmp_path / "network.h5")
    assert not qubicml.load_network(tmp_path / "network.h5", **choice)["B"].exact


READERS = {
    "observation_v1.h5": lambda path: qubicml.read_observation(path).tod,
    "cleaner_v1.safetensors": lambda path: parameters_to_vector(cmbclean.load(path).parameters()),
    "maps_v1.fits.gz": lambda path: qubicml.read_maps(path).sky,
}


@pytest.mark.parametrize("name", READERS)
@given(place=st.floats(0, 0.99), cut=st.booleans())
def test_a_damaged_file_is_named_or_reads_the_same(tmp_path_factory, name, place, cut):
    stored, path = (STORED / name).read_bytes(), tmp_path_factory.mktemp("damaged") / name
    path.write_bytes(stored)
    if name.endswith(".h5"):  # as it is written today
        qubicml.write_observation(path, qubicml.read_observation(path), overwrite=True)
    expected, whole = READERS[name](path).tolist(), path.read_bytes()
    start = int(place * len(whole))
    path.write_bytes(whole[:start] + (b"" if cut else bytes(16) + whole[start + 16 :]))
    try:
        np.testing.assert_array_equal(READERS[name](path).tolist(), expected)
    except qubicml.InputError as error:
        assert name in str(error)


def test_imported_timelines_with_no_noise_settings_have_theirs_estimated(
    tmp_path, small, small_observation
):
    np.save(tmp_path / "tod.npy", small_observation.tod[0].astype(">f8"))
    (tmp_path / "settings.toml").write_text("[instrument]\nconfig = 'TD'\n[sky]\nnside = 32")
    silent = qubicml.Acquisition(qubicml.read_settings(tmp_path / "settings.toml"), small.pointing)
    estimated, given = (qubicml.import_timelines(tmp_path / "tod.npy", a) for a in (silent, small))
    assert estimated.noise is None and given.noise == small_observation.noise
    maps = [qubicml.reconstruct(observation) for observation in (estimated, given)]
    ratio = (maps[0].sigma / maps[1].sigma)[0][:, maps[1].patch[0]]
    np.testing.assert_allclose(ratio, 1, atol=0.05)


def test_pickled_timelines_are_not_loaded(tmp_path, small):
    np.save(tmp_path / "tod.npy", np.array([torch.ones(1)], dtype=object))
    with pytest.raises(qubicml.InputError, match="tod.npy"):
        qubicml.import_timelines(tmp_path / "tod.npy", small)


class TestAtomicWrites:
    def test_an_interrupted_write_leaves_the_old_file(self, tmp_path):
        (tmp_path / "out").write_text("old")
        with (
            pytest.raises(KeyboardInterrupt),
            replacing(tmp_path / "out", overwrite=True) as temporary,
        ):
            temporary.write_text("half")
            raise KeyboardInterrupt
        assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]

    def test_four_writers_leave_one_whole_file(self, tmp_path):
        def write(letter):
            with replacing(tmp_path / "out", overwrite=True) as temporary:
                temporary.write_text(letter * 10**6)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, "abcd"))
        assert [
            path.read_text() in {letter * 10**6 for letter in "abcd"} for path in tmp_path.iterdir()
        ] == [True]
