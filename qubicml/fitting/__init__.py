"""Measuring the instrument's constants from timelines, and their errors in the maps."""
