"""Reading the telescope's own files."""

import h5py
import numpy as np
import pytest
from astropy.io import fits
from conftest import ROOT
from raw_folders import SATURATED, START, clocks, write_mount, write_science, write_table

import qubicml
from qubicml.raw.alignment import Aligned
from qubicml.raw.reading import recordings_in
from qubicml.raw.wiring import WIRING

RATE = 157.36
TIME = START + 0.37 + np.arange(2000) / RATE
ADU = np.random.default_rng(0).integers(-4e6, 4e6, (2, 128, len(TIME)))
SLOW = START - 2 + np.arange(1700) / 100.3


def azimuth(time):
    return 355 + 1.2 * (time - START)


def write(folder, mount="plc", **options):
    for asic in (1, 2):
        write_science(folder, asic, TIME, ADU[asic - 1], **options)
    write_mount(folder, mount, SLOW, azimuth(SLOW), 50 + 0.1 * (SLOW - START))
    return folder


def aligned(recording, lags=(0, 0)):
    return Aligned(recording, np.array(lags[: len(recording.readouts)], float), np.ones(248))


def test_the_wiring_is_the_documented_one(shared):
    table = np.loadtxt(shared / "qubicstudio/tes_to_detector.csv", int, delimiter=",", skiprows=1)
    assert np.array_equal(WIRING[table[:, 0] - 1, table[:, 1] - 1], table[:, 3])


@pytest.mark.parametrize("kind", ["i4", "f8"])
def test_values_and_times_survive_split_files_and_lost_packets(tmp_path, kind):
    lost = [5, 700, *range(1000, 1300)]  # more than the counter can count
    recording = qubicml.read_raw(write(tmp_path, lost=lost, files=3, kind=kind))
    for readout, adu in zip(recording.readouts, ADU, strict=True):
        assert np.array_equal(readout.read(3, 1690)[0], np.delete(adu, lost, 1)[:, 3:1690])
        assert np.abs(readout.time - np.delete(TIME, lost)).max() < 0.5 / RATE
    assert any("ASIC 2 lost 302 samples" in note for note in recording.notes)


def test_unsigned_columns_are_read_with_their_zero(tmp_path):
    write_science(tmp_path, 1, TIME, np.abs(ADU[0]), kind="u4")
    assert np.array_equal(qubicml.read_raw(tmp_path).readouts[0].read(0, 2000)[0], np.abs(ADU[0]))


def test_without_gps_the_computer_gives_the_true_rate(tmp_path):
    recording = qubicml.read_raw(write(tmp_path, gps=False, lost=[9]))
    assert np.abs(recording.readouts[0].time - 0.25 - np.delete(TIME, 9)).max() < 1e-3
    assert any("no GPS" in note for note in recording.notes)


@pytest.mark.parametrize("kind", ["plc", "axes", "laboratory", "extern"])
def test_each_mount_gives_the_pointing(tmp_path, kind):
    part = aligned(qubicml.read_raw(write(tmp_path, kind)))
    zero = azimuth(SLOW).mean() * part.mount.relative
    assert part.mount.relative == (kind == "laboratory")
    errors = (part.angles["azimuth"] + zero - azimuth(part.time) + 180) % 360 - 180
    assert np.abs(errors).max() < 0.01
    assert np.abs(part.angles["elevation"] - 50 - 0.1 * (part.time - START)).max() < 0.01
    assert (part.angles["angle_hwp"] == 30).all()


def test_each_asic_is_moved_by_its_lag_and_keeps_its_values(tmp_path):
    adu = ADU.copy()
    adu[1, 0, 50] = SATURATED
    write(tmp_path, lost=[7])
    write_science(tmp_path, 2, TIME, adu[1])
    tod, flags = aligned(qubicml.read_raw(tmp_path), (0, -20.2 / RATE)).read(0, 2020)
    first, second = WIRING[:, 0]
    assert np.flatnonzero(flags[0, first]).tolist() == [7, *range(2000, 2020)]
    assert np.flatnonzero(flags[0, second]).tolist() == [*range(20), 70]
    assert np.array_equal(tod[0, first, 8:2000], adu[0, 0, 8:])
    assert np.array_equal(tod[0, second, 71:], adu[1, 0, 51:])


def test_a_warm_bath_a_closed_dome_a_moving_plate_and_a_turnaround_are_flagged(tmp_path):
    since = SLOW - START
    write(tmp_path)
    write_mount(tmp_path, "plc", SLOW, 2 * since.clip(max=10.5), 50 + 0 * since, 3 + (since > 8))
    ohms = 8.44521 * np.exp(np.sqrt(31.18887 / np.where(since < 2, 0.36, 0.32)))
    time = clocks(SLOW) | {"timestamp": SLOW}
    write_table(tmp_path / "Hks/hk-MMR-1.fits", "MMR_HK", time | {"MMR3_CH2_R": ohms})
    doors = {"Temp_18": np.where(abs(since - 4.5) < 0.5, 60, 3), "Temp_19": 0 * since - 1060}
    write_table(tmp_path / "Hks/hk-extern-1.fits", "EXTERN_HK", time | doors)
    part = aligned(qubicml.read_raw(tmp_path))
    spans = {name: part.time[ticks][[0, -1]] - START for name, ticks in part.conditions.items()}
    expected = {
        "the bath is above 350 mK": [0.37, 2],
        "the dome is closed": [4, 5],
        "the half-wave plate moves": [7, 9],
        "the mount turns around": [10.95, 13.07],
    }
    assert spans == {name: pytest.approx(x, abs=0.03) for name, x in expected.items()}
    assert np.array_equal(part.read(0, 2000)[1][0, 0], np.any(list(part.conditions.values()), 0))


def test_damaged_files_are_named_and_the_rest_is_kept(tmp_path):
    write(tmp_path, files=2)
    cut, empty = sorted(tmp_path.glob("Sums/*asic1*"))[1], sorted(tmp_path.glob("Sums/*asic2*"))[1]
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    empty.write_bytes(b"")
    (tmp_path / "Hks/conf-asics-1.fits").write_bytes(b"not FITS" * 500)
    packets = tmp_path / "Hks/POINTING.dat"
    hostile = (
        f"RX{START}XR1:1:1:0:0\nAZ:0:0:open({str(tmp_path / 'ran')!r},'w'):0:\nEL:0:0:0:0:\n\n"
    )
    packets.write_bytes(b"\xaa\xaa" + hostile.encode() + packets.read_bytes()[:-150])
    recording = qubicml.read_raw(tmp_path)
    notes, rows = "\n".join(recording.notes), len(recording.readouts[0].time)
    for words in (
        f"{cut.name}: it is cut after {rows - 1000} of 1000 rows",
        f"{empty.name}: it is empty",
        "conf-asics-1.fits: not readable",
        "POINTING.dat: 2 of 1701 packets",
    ):
        assert words in notes
    assert 1400 < rows < 1500 and len(recording.readouts[1].time) == 1000
    assert np.array_equal(recording.readouts[0].read(0, rows)[0], ADU[0, :, :rows])
    assert not (tmp_path / "ran").exists()


def test_the_feedback_resistor_and_the_bias_set_the_unit(tmp_path):
    write(tmp_path)
    columns = {"TESOffset": 3.0, "Relays state": 1, "nsample": 100}
    columns = clocks(SLOW[:2]) | {name: np.full(2, x) for name, x in columns.items()}
    write_table(tmp_path / "Hks/conf-asics-1.fits", "CONF_ASIC1", columns, ASIC_NUM=1)
    watts = [readout.watts for readout in qubicml.read_raw(tmp_path).readouts]
    np.testing.assert_allclose(watts, [4.585e-12 * 3e-6, 4.585e-13 * 2e-6], 1e-3)


def write_level1(path, tod, order="TES", unit="ADU", flags=None):
    with h5py.File(path, "w") as file:
        file.attrs.update(TELESCOP="QUBIC", FILETYPE="QUBIC LEVEL1", UNITS=unit, INDXTYPE=order)
        file["SCIENCE DATA/TIMESTAMP"], file["SCIENCE DATA/TOD"] = TIME, tod
        file["SCIENCE DATA/FLAGS"] = np.zeros(tod.shape, "u8") if flags is None else flags
        slow = {"TIMESTAMP": SLOW, "AZIMUTH": azimuth(SLOW), "ELEVATION": 50 + 0 * SLOW}
        for name, values in (slow | {"ROTATION": 0 * SLOW, "HWP": 2 + 0 * SLOW}).items():
            file[f"HOUSEKEEPING/{name}"] = values
    return path


def test_level_1_is_read_in_either_order_with_its_flags(tmp_path):
    by_detector = np.zeros((248, 2000))
    by_detector[WIRING[WIRING >= 0]] = ADU[WIRING >= 0]
    flags = np.zeros(by_detector.shape, "u8")
    flags[9, 5], flags[9, 6], flags[9, 7], flags[:, 20] = 1 << 63, 1 << 27, 1 << 57, 1 << 41
    files = (
        write_level1(tmp_path / "tes.hdf5", ADU.reshape(256, -1)),
        write_level1(tmp_path / "qs.hdf5", by_detector, "QUBICSOFT", flags=flags),
    )
    (first, _), (second, bad) = (aligned(qubicml.read_raw(x)).read(0, 2000) for x in files)
    assert np.array_equal(first[0], by_detector) and np.array_equal(second[~bad], first[~bad])
    assert np.flatnonzero(bad[0, 9, :15]).tolist() == [5, 7] and bad[0, :, 20].all()


def test_what_cannot_be_imported_is_refused_by_name(tmp_path):
    def refused(paths, words, **sections):
        with pytest.raises(qubicml.InputError, match=words):
            qubicml.import_raw(tmp_path / "obs.h5", paths, qubicml.Settings(**sections))

    refused(tmp_path, "not a QubicStudio folder")
    refused(tmp_path / "absent", "absent: no such file")
    watts = write_level1(tmp_path / "watt.hdf5", 1e-9 * ADU.reshape(256, -1), unit="Watt")
    refused(watts, "not linear in the signal")
    day = write(tmp_path / "day/run").parent
    assert recordings_in(day) == [day / "run"]
    refused([day, day / "run"], "overlap in time")
    refused(day, "only the demonstrator's wiring", instrument={"config": "FI"})
    (day / "run/Hks/POINTING.dat").write_bytes(b"")
    refused(day, "no pointing could be read.*POINTING.dat: it is empty")
    for path in day.glob("run/Sums/*"):
        fits.setval(path, "TELESCOP", value="QUBIC")
    refused(day, "no timelines could be read.*format of 2017")
    assert not (tmp_path / "obs.h5").exists()


def import_briefly(output, folder):
    """A third of a second of noise, with all that could be measured stated instead."""
    noise = np.random.default_rng(0).integers(-100, 100, (128, 48))
    write_science(folder, 1, TIME[:48], noise, gps=False)
    write_mount(folder, "axes", SLOW, 30 * (SLOW - START), 20 + 0 * SLOW)
    raw = {"lag_s": (0.25, 0), "sign": -1, "fit": ()}
    model = {"instrument": {"type": "single", "kmax": 1}, "sky": {"continuous": False}}
    qubicml.import_raw(output, folder, qubicml.Settings(raw=raw, **model))
    return noise


def test_what_is_stated_is_obeyed_and_stored_files_keep_their_meaning(tmp_path):
    adu, wired = import_briefly(tmp_path / "obs.h5", tmp_path), WIRING[0] >= 0
    for path in tmp_path / "obs.h5", ROOT / "tests/stored/raw_observation_v1.h5":
        observation = qubicml.read_observation(path)
        pointing, settings = observation.acquisition.pointing, observation.acquisition.settings
        tod = observation.tod[0, WIRING[0, wired]]
        np.testing.assert_allclose(tod, -4.585e-13 * 2e-6 * adu[wired], 1e-3)
        assert np.abs(pointing.time - TIME[:48]).max() < 1e-3 and pointing.pressure_hpa == 555
        assert observation.flagged == 124 * 48 and observation.noise is None
        assert (settings.sky.stokes, settings.raw.scale) == ("I", "nominal")
