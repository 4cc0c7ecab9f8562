"""Cleaning QUBIC's maps: I, Q and U on a cut sky."""
