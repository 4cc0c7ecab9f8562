"""The parts of the instrument that calibration files describe, and their built-in values.

The numbers are those of the QUBIC collaboration's calibration files (detector array v4, optics v3,
primary beam v2), as distributed with qubicsoft.
"""

from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from qubicml.instrument.beams import Beam, GaussianBeam
from qubicml.settings import NonNegative, Positive, Section


class Component(NamedTuple):
    """One optical element, from the window inward."""

    name: str
    temperature_k: Positive
    transmission: Annotated[float, Field(ge=0, le=1)]
    emissivity: NonNegative
    polarisations: int


class Detectors(Section):
    """Each detector's centre (x, y) in m, efficiency and grid, and their common area."""

    centres_m: list[tuple[float, float]] = Field(min_length=1)
    efficiency: list[NonNegative]
    grid: list[Literal[0, 1]]
    area_m2: Positive

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if not len(self.centres_m) == len(self.efficiency) == len(self.grid):
            raise ValueError("each detector needs a centre, an efficiency and a grid")
        return self

    def doubled(self) -> "Detectors":
        """With a second grid, at the same places."""
        return Detectors(
            centres_m=2 * self.centres_m,
            efficiency=2 * self.efficiency,
            grid=self.grid + [1] * len(self.grid),
            area_m2=self.area_m2,
        )


class Horns(Section):
    count: int = Field(gt=0)
    closed: int = Field(default=0, ge=0)
    spacing_m: Positive = 0.014
    radius_m: Positive = 0.0066
    angle_deg: float = 45


class MeasuredPeaks(Section):
    """Peaks from a synthesised-beam file, as (frequency, detector, peak); angles in radians."""

    frequencies_ghz: list[float]
    theta: list[list[list[float]]]
    phi: list[list[list[float]]]
    weight: list[list[list[float]]]


class Hardware(Section):
    detectors: Detectors
    horns: Horns
    optics: dict[int, list[Component]]  # for each band in GHz
    beam: Beam = Field(default=GaussianBeam(), discriminator="shape")
    peaks: MeasuredPeaks | None = None


def built_in_detectors(config: str) -> Detectors:
    """Four quadrants of 248, each a quarter turn from the one before. The TD has the third."""
    row_lengths = [8, 9, 11, 12, 12, 14, 15, 15, 16] + 8 * [17]
    first = np.array(
        [
            complex(50.4 - 3 * row, -2.4 - 3 * column)
            for row, length in enumerate(row_lengths)
            for column in range(length)
        ]
    )
    turns = [1, 1j, -1, -1j] if config == "FI" else [-1]
    places = 1e-3 * np.concatenate([first * turn for turn in turns])
    return Detectors(
        centres_m=list(zip(places.real, places.imag, strict=True)),
        efficiency=[0.8] * len(places),
        grid=[0] * len(places),
        area_m2=2.7e-3**2,
    )


def built_in_horns(config: str) -> Horns:
    return Horns(count=400 if config == "FI" else 64)


def built_in_optics(config: str, band: int) -> list[Component]:
    dichroic = [("dichro", 1, 0.95, 0.02, 2)] if config == "FI" else []
    last_filters = (
        ("7cmlpe", "6.2cmlpe", "5.6cmlpe") if band == 150 else ("9cmlpe", "11cmlpe", "bdf")
    )
    rows = [
        *[(name, 290, 0.98, 0.01, 1) for name in ("winb1", "block1", "block2")],
        ("block3", 45, 0.95, 0.01, 1),
        *[(name, 45, 0.98, 0.01, 1) for name in ("block4", "block5")],
        ("block6", 5, 0.98, 0.01, 1),
        ("12cmed", 5, 0.95, 0.02, 1),
        ("hwp", 5, 0.95, 0.025, 1),
        ("polgr", 5, 0.99, 0.01, 2),
        ("ba2ba", 5, 0.99, 0.05, 2),
        ("combin", 1, 0.99, 0.01, 2),
        ("cslpe", 1, 0.95, 0.02, 2),
        *dichroic,
        ("ndf", 1, 1.0, 0.0, 2),
        *[(name, 0.35, 0.98, 0.02, 2) for name in last_filters],
    ]
    return [Component(*row) for row in rows]
