"""Compiled loops over samples. They see NumPy arrays only: no units, spaces or gradients."""
