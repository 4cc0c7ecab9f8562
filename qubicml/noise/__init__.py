"""Noise in the timelines: its model, its simulation and its estimation."""
