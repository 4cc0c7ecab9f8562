"""NaMaster's band powers for the maps of tests/test_patch.py, which compares ours with them.

Run it with a Python that has pymaster (conda-forge's `namaster`) and healpy:
    python benchmarks/namaster.py > tests/stored/namaster.json
"""

import json

import healpy
import numpy as np

NSIDE = 128
EDGES = np.r_[2, np.arange(20, 361, 20), 3 * NSIDE]


def case():
    """Two noisy maps of one sky, weights that fall to zero 22° from a point, and a beam."""
    generator, lmax = np.random.default_rng(0), 3 * NSIDE - 1
    ell = healpy.Alm.getlm(lmax)[0]
    real, imaginary = generator.standard_normal((2, 3, len(ell)))
    t, e, b = (real + 1j * imaginary * (np.arange(len(ell)) > lmax)) * (ell > 1) / (ell + 10)
    sky = healpy.alm2map([100 * t, e + 0.5 * t, 0.2 * b], NSIDE)
    maps = sky + 0.3 * generator.standard_normal((2, *sky.shape))
    vectors = np.array(healpy.pix2vec(NSIDE, np.arange(sky.shape[1])))
    angles = np.arccos(healpy.ang2vec(316, -58, lonlat=True) @ vectors) / np.radians(22)
    weights = np.cos(np.pi / 2 * angles) ** 2 * (angles < 1)
    maps[:, 0] -= np.average(maps[:, 0], -1, weights)[:, None]
    return maps, weights, healpy.gauss_beam(np.radians(0.4), lmax)


if __name__ == "__main__":
    import pymaster

    maps, weights, beam = case()
    bins = pymaster.NmtBin.from_edges(EDGES[:-1], EDGES[1:], is_Dell=True)
    (t1, p1), (t2, p2) = (
        [pymaster.NmtField(weights, part, beam=beam, n_iter=0) for part in (sky[:1], sky[1:])]
        for sky in maps
    )
    pairs = (t1, t2), (p1, p2), (t1, p2), (t2, p1)
    tt, pp, te, et = (pymaster.compute_full_master(*pair, bins) for pair in pairs)
    rows = dict(TT=tt[0], EE=pp[0], BB=pp[3], TE=(te[0] + et[0]) / 2)
    print(json.dumps({name: [float(f"{x:.7g}") for x in row] for name, row in rows.items()}))
