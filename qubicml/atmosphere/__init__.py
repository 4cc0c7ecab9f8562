"""The atmosphere: what it emits, and the noise model that follows its turbulence."""
