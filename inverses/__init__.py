"""One inverse for each operator. Importing this package pairs them."""

from inverses import analytic, blocks, chain, dynamic, projection

__all__ = ["analytic", "blocks", "chain", "dynamic", "projection"]
