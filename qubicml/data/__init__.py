"""Time-ordered data: observations, their noise, their files, and datasets of many."""
