"""The CMB's power spectra and the tensor-to-scalar ratio r, from maps of a patch of sky."""
