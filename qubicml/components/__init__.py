"""Maps of the sky's components, straight from the timelines and from external maps."""
