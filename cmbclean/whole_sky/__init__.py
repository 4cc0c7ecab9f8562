"""Cleaning temperature maps of the whole sky, and the simulated skies to learn that from."""
