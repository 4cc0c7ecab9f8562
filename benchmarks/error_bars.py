"""Residuals over the reported pixel noise, across noise draws: their RMS should be 1.

python benchmarks/error_bars.py [JOB] [--draws N]
"""

import argparse

import numpy as np
from speed import COMMON, JOBS

import qubicml


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", nargs="?", choices=JOBS, default="4-maps")
    parser.add_argument("--draws", type=int, default=100)
    arguments = parser.parse_args()
    acquisition = qubicml.Acquisition(
        COMMON.replace(instrument={"spectrum": "linear"}).replace(**JOBS[arguments.job])
    )
    sky = qubicml.simulate_sky(
        acquisition.sky_space.nside, acquisition.instrument.frequencies, seed=31
    )
    # Each sub-band sees its own sky at its own resolution, which the maps can only average.
    signal, truth = (
        qubicml.observe(acquisition, sky, noiseless=True).tod,
        qubicml.expected_maps(acquisition, sky),
    )
    network, squares, products = qubicml.Network(acquisition), 0, 0
    for seed in range(arguments.draws):
        maps = network.reconstruct(signal + network.noise.draw(acquisition, seed))
        pulls = ((maps.sky - truth) / maps.sigma)[..., maps.pixels]
        squares = squares + pulls**2 / arguments.draws
        products = products + pulls[:-1, 0] * pulls[1:, 0] / arguments.draws

    print(f"{arguments.draws} draws of {maps.passes} passes; the noise took {maps.noise_passes}")
    print("GHz      patch I, Q, U        edge I, Q, U     I with the next band: found, stated")
    patch, edge, covariance = maps.patch, maps.edge, maps.band_covariance()
    for band, about in enumerate(maps.bands):
        widths = [
            np.sqrt(squares[band][:, region[band, maps.pixels]].mean(-1))
            for region in (patch, edge)
        ]
        row = f"{about.frequency_ghz:5.1f}" + "".join(f"{width:7.3f}" for width in np.ravel(widths))
        if band + 1 < len(maps.bands):
            both = patch[band] & patch[band + 1]
            stated = covariance[band, band + 1, both] / maps.sigma[band : band + 2, 0, both].prod(0)
            row += f"{products[band, both[maps.pixels]].mean():10.2f}{stated.mean():7.2f}"
        print(row)


if __name__ == "__main__":
    main()
