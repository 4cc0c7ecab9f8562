"""One inverse for each operator. Importing this package pairs them."""

from inverses import analytic, chain, chebyshev, dynamic

__all__ = ["analytic", "chain", "chebyshev", "dynamic"]
