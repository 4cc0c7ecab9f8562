"""Spaces, the operator contract, QUBIC's forward operators and the kernels that run them."""
