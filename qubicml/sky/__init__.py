"""The sky's spectra and emission laws, and simulated skies."""
