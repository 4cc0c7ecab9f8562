"""Whole-sky arrays that keep the Solar dipole, or are in the other ordering."""

import healpy
import numpy as np
import pytest

import cmbclean
from qubicml import InputError


@pytest.fixture(scope="module")
def cleaner():
    return cmbclean.load("planck")


@pytest.fixture(scope="module")
def maps(cleaner):
    settings = cleaner.settings.replace(skies={"templates": "synthetic", "pysm_share": 0})
    return cmbclean.Simulator(settings).draw(1).maps[0]


def test_the_solar_dipole_is_removed_and_said(cleaner, maps):
    toward = healpy.ang2vec(264.02, 48.25, lonlat=True)
    dipole = 3362 * toward @ healpy.pix2vec(32, np.arange(maps.shape[1]))
    plain, found = cleaner.clean(maps, draws=2), cleaner.clean(maps + dipole, draws=2)
    assert (found.mean - plain.mean).std() < 1
    note, *others = found.doubts
    assert "a dipole of 336" in note and "l = 264.0°" in note and others == plain.doubts


def test_a_nested_array_is_refused(cleaner, maps):
    nested = healpy.reorder(maps, r2n=True)
    with pytest.raises(InputError, match="the maps seem to be in NESTED order"):
        cleaner.clean(nested)
    with pytest.raises(InputError, match=r"numbered \[7\]"):
        cleaner.clean([*maps[:-1], nested[-1]])
