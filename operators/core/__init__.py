"""Spaces, the operator contract, and the algebra of operators."""
