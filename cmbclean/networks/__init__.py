"""The methods that turn maps into an estimate of the CMB."""
