"""Makes each usual mistake with the full instrument, and shows what `diagnose` says of it.

python benchmarks/diagnosis.py [random|sweep] [NSIDE]
"""

import sys
import time
from dataclasses import replace

import numpy as np

import qubicml

SCANS = {
    "random": {"pointings": 400, "seed": 1},
    "sweep": {
        "kind": "sweep",
        "period_s": 1 / 156.25,
        "duration_h": 0.003,
        "azimuth_speed_deg_s": 4,
        "plate": "spinning",
    },
}


def mistakes(acquisition, sky):
    """Observations that claim `acquisition`, with the cause that should be named."""
    settings, pointing = acquisition.settings, acquisition.pointing

    def timelines(true):
        return qubicml.observe(true, sky, seed=1).tod

    def other(**instrument):
        return qubicml.Acquisition(settings.replace(instrument=instrument), pointing)

    def pointed(**changes):
        names = "azimuth", "elevation", "pitch", "angle_hwp", "time"
        columns = {name: getattr(pointing, name) for name in names} | changes
        return acquisition.with_pointing(qubicml.Pointing.from_exact(columns, settings.scan))

    tod, gains = timelines(acquisition), np.random.default_rng(0).normal(1, 0.2, 992)
    yield None, acquisition, tod
    yield "shift in time", acquisition, np.roll(tod, 1, -1)
    yield "shift in time", acquisition, np.roll(tod, -2 if pointing.period > 0.1 else -9, -1)
    yield "order of the axes", acquisition, tod[0].T.ravel()
    yield "band", other(frequency_ghz=220), tod
    yield "bandwidth", acquisition, timelines(other(type="MB", sub_bands=8))
    yield "angles", pointed(pitch=np.radians(pointing.pitch)), tod
    yield "gains", acquisition, timelines(acquisition.with_constants(gain=gains))
    yield "noise level", acquisition, 1e3 * tod
    if pointing.period < 0.1:
        yield "time constant", acquisition, timelines(acquisition.with_constants(tau=0.03))


def main(scan="random", nside="32"):
    settings = qubicml.Settings(sky={"nside": int(nside)}, scan=SCANS[scan], noise={"years": 3})
    sky = qubicml.simulate_sky(int(nside), seed=1)
    for cause, claimed, tod in mistakes(qubicml.Acquisition(settings), sky):
        observation = qubicml.Observation.from_timelines(claimed, tod)
        observation = replace(observation, noise=qubicml.NoiseModel.of(claimed))
        start = time.process_time()
        found = qubicml.diagnose(observation)
        verdict = "right" if found.cause == cause else f"WRONG, {found.tried}"
        print(f"{cause}: {verdict} in {time.process_time() - start:.1f} s of CPU\n  {found}")


if __name__ == "__main__":
    main(*sys.argv[1:])
