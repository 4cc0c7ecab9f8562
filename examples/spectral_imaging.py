"""Unmix four bands from two focal planes, and draw the maps and a dusty pixel's spectrum.

PNGs are written to the current folder.
"""

import numpy as np
from matplotlib.figure import Figure

import qubicml

settings = qubicml.Settings(
    instrument={"type": "DB", "sub_bands": 8, "maps": 4},
    sky={"nside": 128},
    scan={
        "pointings": 2000,
        "seed": 1,
        "ra_deg": 240,
        "dec_deg": -75,
    },  # nearer the Galaxy than QUBIC's field
    noise={"years": 3},
)
acquisition = qubicml.Acquisition(settings)
frequencies = acquisition.instrument.frequencies
skies = qubicml.simulate_sky(settings.sky.nside, frequencies, seed=1)
maps = qubicml.reconstruct(qubicml.observe(acquisition, skies, seed=2))
truth = qubicml.expected_maps(acquisition, skies)
print(maps.solution)

labels = [f"{band.frequency_ghz:.0f} GHz, {band.fwhm_deg:.2f}°" for band in maps.bands]
for label, (in_i, in_qu) in zip(
    labels, qubicml.rms_error(maps.sky, truth, maps.patch), strict=True
):
    print(f"{label}: error {in_i:.1f} µK in I and {in_qu:.1f} µK in Q and U")

patch = maps.patch.all(0)
rows = [dict(zip(labels, sky[:, 0], strict=True)) for sky in (truth, maps.sky)]
qubicml.plot_comparison(*rows, patch, "I").savefig("spectral_maps.png", dpi=90)

# The dustiest of the well-observed pixels is the one that brightens most with frequency.
deep = (maps.coverage > 0.7 * maps.coverage.max(-1, keepdims=True)).all(0)
pixel = np.where(deep, truth[-1, 0] - truth[0, 0], -np.inf).argmax()
sigma = maps.sigma[:, 0, pixel]
correlation = maps.band_covariance()[..., pixel] / np.outer(sigma, sigma)
print("Correlation of that pixel's noise between bands:", correlation.round(2), sep="\n")

centres, lows, highs = np.array([(b.frequency_ghz, b.low_ghz, b.high_ghz) for b in maps.bands]).T
figure = Figure(figsize=(6, 5.5), layout="constrained")
spectrum, residual = figure.subplots(2, sharex=True, height_ratios=[3, 1])
spectrum.plot(centres, truth[:, 0, pixel], "k_", markersize=25, label="true mean over the band")
spectrum.errorbar(
    centres,
    maps.sky[:, 0, pixel],
    sigma,
    [centres - lows, highs - centres],
    "o",
    label="reconstructed",
)
spectrum.set(ylabel="I, µK_CMB", title=f"Pixel {pixel}")
spectrum.legend()
residual.errorbar(centres, (maps.sky - truth)[:, 0, pixel], sigma, fmt="o")
residual.axhline(0, color="k", linewidth=0.8)
residual.set(xlabel="frequency, GHz", ylabel="residual, µK")
figure.savefig("spectral_pixel.png", dpi=100)
