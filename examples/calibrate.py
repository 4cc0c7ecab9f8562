"""Miscalibrate the instrument, show the false polarisation, and remove it by a blind fit.

PNGs are written to the current folder.
"""

from dataclasses import replace

import numpy as np

import qubicml

settings = qubicml.Settings(
    sky={"nside": 32},
    scan={"pointings": 200, "period_s": 0.0064, "seed": 1},
    noise={"years": 3},
)
nominal = qubicml.Acquisition(settings)
gains = np.random.default_rng(0).normal(1, 0.1, len(nominal.instrument))
shared = {"tau": 0.016, "peak_1": 1.1, "peak_2": 0.9}
true = nominal.with_constants(gain=gains / gains.mean(), **shared)

# The sky has no polarisation at all, so whatever Q and U hold beyond the noise is false.
sky = qubicml.expected_maps(nominal, qubicml.simulate_sky(settings.sky.nside, seed=1))
sky[:, 1:] = 0
observation = replace(qubicml.observe(true, sky, presmoothed=True, seed=2), acquisition=nominal)

fit = qubicml.calibrate(observation, ["gain:detector", *shared])
print(fit)

before, after = qubicml.reconstruct(observation), qubicml.reconstruct(fit.apply(observation))
for label, maps in {"before": before, "after": after}.items():
    ((in_i, in_qu),) = qubicml.rms_error(maps.sky, sky, after.patch)
    print(f"{label}: error {in_i:.2f} µK in I, and {in_qu:.2f} µK of false polarisation")
print(f"noise alone: {qubicml.rms_error(after.sigma, 0, after.patch)[0, 1]:.2f} µK in Q and U")

qubicml.plot_before_after(before, after, sky).savefig("calibration_maps.png")
qubicml.plot_focal_plane(fit, nominal).savefig("calibration_detectors.png")
qubicml.plot_corner(fit, truth=shared).savefig("calibration_corner.png")
