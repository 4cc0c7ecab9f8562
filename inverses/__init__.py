"""One inverse for each operator. Importing this package pairs them."""

from inverses import analytic, blocks, chain, chebyshev, dynamic

__all__ = ["analytic", "blocks", "chain", "chebyshev", "dynamic"]
