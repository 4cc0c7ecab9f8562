"""The map-making equation, and the ways to solve it."""
