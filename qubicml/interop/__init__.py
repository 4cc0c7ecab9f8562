"""Bridges to pyoperators and to a running qubicsoft."""
