"""Spaces, the operator contract, and the algebra of operators."""

# These give operators their arithmetic.
from operators.core import blocks, sequential

__all__ = ["blocks", "sequential"]
