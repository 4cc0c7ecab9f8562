"""Least-squares fits of the parameters of operators, to a known sky or blind."""
