"""Cleaning QUBIC's maps: I, Q and U on a cut sky, their spectra, and r."""
