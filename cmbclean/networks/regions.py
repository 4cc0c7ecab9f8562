"""The harmonics as a few flat images, each a row of HEALPix's square faces."""

from collections.abc import Sequence

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from torch import Tensor, nn

from cmbclean.settings import PAPER_REGIONS


class Regions(nn.Module):
    """RING maps (..., pixel) ↔ images (..., nside, nside × faces), one for each group of faces."""

    pixels: Tensor
    places: Tensor

    def __init__(self, nside: int, regions: Sequence[Sequence[int]] = PAPER_REGIONS) -> None:
        super().__init__()
        grid = Healpix_Base(nside, "RING")
        row, column = np.indices((nside, nside))
        images = [
            np.hstack([grid.xyf2pix(np.dstack([column, row, 0 * row + face])) for face in faces])
            for faces in regions
        ]
        self.nside, self.sizes = nside, [image.size for image in images]
        pixels = torch.as_tensor(np.concatenate([image.ravel() for image in images]))
        self.register_buffer("pixels", pixels, persistent=False)
        self.register_buffer("places", pixels.argsort(), persistent=False)

    def cut(self, maps: Tensor) -> list[Tensor]:
        parts = maps[..., self.pixels].split(self.sizes, -1)
        return [part.unflatten(-1, (self.nside, -1)) for part in parts]

    def join(self, images: Sequence[Tensor]) -> Tensor:
        return torch.cat([image.flatten(-2) for image in images], -1)[..., self.places]
