"""Bright, compact sources in the timelines: finding them, and fitting them."""
