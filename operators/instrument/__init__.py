"""QUBIC's ten operators, and those that mix bands and choose pixels."""

# Whichever operator is imported first, chains then know how to fuse it.
from operators.instrument import fusion_rules

__all__ = ["fusion_rules"]
