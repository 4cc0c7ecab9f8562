"""Writes QubicStudio folders, for the tests and the benchmarks."""

from pathlib import Path

import numpy as np
from astropy.io import fits

import qubicml
from qubicml.instrument.bright_source import source_timelines, sub_band_responses
from qubicml.raw.importing import SITE
from qubicml.raw.wiring import WIRING

START = 1_774_656_000  # 2026-03-28, with the Moon 45° up
SATURATED = 4_194_176


def write_table(path, name, columns, **header):
    rows = np.rec.fromarrays(list(columns.values()), names=list(columns))
    table = fits.BinTableHDU(rows, name=name)
    table.header.update(INSTRUME="QUBIC", **header)
    path.parent.mkdir(parents=True, exist_ok=True)
    fits.HDUList([fits.PrimaryHDU(), table]).writeto(path, overwrite=True)


def clocks(time, gps=True):
    """The computer's is 0.25 s late. The GPS date turns 0.4 s before the pulse that it names."""
    date = np.floor(time + 0.4) * gps
    return {"ComputerDate": (1000 * time + 250).astype("i8"), "GPSDate": 1000 * date.astype("i8")}


def write_science(folder, asic, time, adu, lost=(), files=1, kind="i4", gps=True):
    """`adu` is (channel, sample). The rows `lost` never arrive."""
    rows = np.arange(len(time))
    columns = clocks(time, gps) | {"PPS": (time // 1 % 2).astype("u1"), "CN": rows % 128}
    columns |= {f"pixel{tes}": values.astype(kind) for tes, values in enumerate(adu, 1)}
    for number, part in enumerate(np.array_split(np.delete(rows, list(lost)), files)):
        path = Path(folder) / f"Sums/science-asic{asic}-2026.03.28.00000{number}.fits"
        write_table(path, "ASIC_SUMS", {k: x[part] for k, x in columns.items()}, ASIC_NUM=asic)


def write_mount(folder, kind, time, azimuth, elevation, plate=3):
    """For "plc", "axes", "laboratory" or "extern". The laboratory's azimuth is about its mean."""
    slow = Path(folder) / "Hks"
    pulse = np.diff(time // 1, prepend=time[0] // 1).astype("u1")
    internal = clocks(time) | {"Platform-PPS": pulse, "HWP-Position": (0 * pulse + plate)}
    if kind == "laboratory":
        counts = np.array([azimuth - azimuth.mean(), elevation]) * 65536 / 360
        internal["Platform-Azimut"] = np.rint(counts[0] + 32768).astype("u2")
        internal["Platform-Elevation"] = np.rint(counts[1] + 10131.591).astype("u2")
    write_table(slow / "hk-intern-2026.03.28.000000.fits", "INTERN_HK", internal)
    if kind == "extern":
        columns = {"RaspberryDate": time.view("i8"), "Pressure_6": azimuth, "Pressure_7": elevation}
        write_table(slow / "hk-extern-2026.03.28.000000.fits", "EXTERN_HK", clocks(time) | columns)
    for name, angles in [("AZ", azimuth % 360), ("EL", elevation)] * (kind == "axes"):
        records = np.rec.fromarrays([0 * time + 0xAA, time, angles], formats="u1,<f8,<f8")
        records.tofile(slow / f"{name}.dat")
    if kind == "plc":
        flags = "0.5:1:0:0:1:1:0:0"
        packets = (
            f"RX{t:.5f}XR{1000 * t - 9e3:.0f}:0:1:1:0:0\nAZ:0:0:{az % 360 - 9:.5f}:7:{flags}\n"
            f"EL:0:0:7:{el - 49.935:.5f}:{flags}\nRO:0:0:7:0:{flags}\nTR:0:0:7:0:{flags}\n"
            for t, az, el in zip(time, azimuth, elevation, strict=True)
        )
        (slow / "POINTING.dat").write_bytes(b"".join(b"\xaa\xaa" + x.encode() for x in packets))


def moon_scan(folder, seed, rate=157.36, seconds=480, mount="plc", moon_k=220, **sections):
    """The Moon as a warm disc, seen by detectors with their faults. Returns the truth.

    The atmosphere fills the beams. `sections` change the settings of the true instrument.
    """
    generator = np.random.default_rng(seed)
    lag, sign = generator.uniform(-1.4, 0.3, 2), generator.choice([-1, 1])
    start = START + 3600 * generator.uniform(-0.5, 0.5)
    scan = {"kind": "sweep", "centre_on": "moon", "start": str(np.datetime64(int(start), "s"))}
    scan |= {"period_s": 1 / rate, "duration_h": seconds / 3600, "plate": "site"}
    scan |= {"azimuth_range_deg": 52, "azimuth_speed_deg_s": 1.9, "turnaround_s": 2}
    scan |= {"elevation_step_deg": 1800 / seconds, "pitch_limit_deg": 0} | SITE
    settings = qubicml.Settings(
        instrument={"config": "TD"},
        sky={"stokes": "I"},
        scan=scan,
        source={"body": "moon", "temperature_k": moon_k},
    ).replace(**sections)
    acquisition = qubicml.Acquisition(settings).truth
    pointing, beams = acquisition.pointing, sub_band_responses(acquisition).sum(0)[0]
    time, count = int(start) + pointing.time, len(pointing)
    moon = source_timelines(acquisition)[0]
    moon *= 3e5 / moon.max() * moon_k / 220 if moon.any() else 0
    air = generator.normal(0, 8e3 / rate**0.5, count).cumsum()
    across = (pointing.azimuth - pointing.azimuth.mean()) / 26
    state = generator.choice(["good", "dead", "saturated"], 248, p=[0.88, 0.08, 0.04])
    gain, jumps = generator.lognormal(0, 0.2, 248), []
    for asic, wired in enumerate(WIRING, 1):
        adu = np.empty((128, count), "i4")
        for channel, detector in enumerate(wired.tolist()):
            values = generator.normal(0, generator.uniform(160, 400) * rate**0.5, count)
            values += generator.normal(0, 750 / rate**0.5, count).cumsum()
            if detector >= 0 and state[detector] == "good":
                ground = generator.normal(2e4, 5e3) * across + generator.normal(0, 5e3) * across**2
                sky = moon[detector] + air * beams[detector] / beams.max() + ground
                for hit in generator.integers(count - 8, size=generator.poisson(seconds / 150)):
                    sky[hit : hit + 8] += generator.uniform(1e5, 1e6) * 0.5 ** np.arange(8)
                values += sign * gain[detector] * sky
                for step in generator.integers(count, size=generator.poisson(seconds / 2000)):
                    values[step:] += generator.choice([-1, 1]) * generator.uniform(3e5, 6e5)
                    jumps.append((detector, time[step]))
            saturated = detector >= 0 and state[detector] == "saturated"
            adu[channel] = SATURATED if saturated else values + generator.uniform(-1e6, 1e6)
        write_science(folder, asic, time + lag[asic - 1], adu, generator.integers(count, size=2))
    every = slice(None, None, max(round(rate / 40), 1))
    angles = pointing.azimuth, pointing.elevation, (pointing.angle_hwp / 15 + 1).astype("u1")
    write_mount(folder, mount, time[every], *(x[every] for x in angles))
    truth = {"lag_s": lag, "sign": sign, "state": state, "gain": gain, "jumps": jumps}
    return truth | {"acquisition": acquisition}
