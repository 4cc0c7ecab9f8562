"""Noise weights."""
