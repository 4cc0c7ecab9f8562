"""From maps at several frequencies to the CMB's posterior. __init__.pyi lists its public names."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
