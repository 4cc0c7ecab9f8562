"""Mistakes in the model of some timelines, found by undoing each on a small part of them."""
