"""A cleaner's settings: the maps it takes, the skies it learns from, its method and schedule."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from qubicml.settings import Fraction, NonNegative, Positive, Section, Sections

MAX_BANDS = 32
# Each is a southern, an equatorial and a northern face that touch along one line.
PAPER_REGIONS = ((11, 4, 0), (8, 5, 1), (9, 6, 2), (10, 7, 3))

Count = Annotated[int, Field(ge=1)]
Probability = Annotated[float, Field(ge=0, le=1)]


class Survey(Section):
    """Whole-sky temperature maps at one resolution. The defaults are Planck's."""

    frequencies_ghz: Annotated[tuple[float, ...], Field(min_length=2, max_length=MAX_BANDS)] = (
        30, 44, 70, 100, 143, 217, 353,
    )  # fmt: skip
    noise_uk_arcmin: tuple[NonNegative, ...] = (150, 162, 210, 77, 33, 47, 154)
    variance_maps: tuple[str, ...] = ()
    nside: Literal[8, 16, 32, 64, 128, 256] = 32
    fwhm_deg: Annotated[float, Field(ge=0, le=30)] = 1.83

    @field_validator("frequencies_ghz")
    @classmethod
    def _rising(cls, frequencies: tuple[float, ...]) -> tuple[float, ...]:
        if not all(1 <= low < high <= 1000 for low, high in pairwise(frequencies)):
            raise ValueError("must rise, and lie from 1 to 1000 GHz")
        return frequencies

    @model_validator(mode="after")
    def _noise_for_each_band(self) -> Self:
        given, bands = len(self.variance_maps or self.noise_uk_arcmin), len(self.frequencies_ghz)
        if given != bands:
            raise ValueError(f"noise_uk_arcmin or variance_maps has {given} of the {bands} bands")
        return self


class SkySettings(Section):
    """The foregrounds to learn from."""

    pysm_share: Probability = 0.4
    scatter: Annotated[float, Field(ge=0, le=0.3)] = 0.1
    by_pixel_share: Probability = 0.75
    templates: Literal["pysm", "synthetic"] = "pysm"

    @model_validator(mode="after")
    def _pysm_skies_need_its_templates(self) -> Self:
        if self.pysm_share and self.templates != "pysm":
            raise ValueError('templates = "synthetic" needs pysm_share = 0')
        return self


class ModelSettings(Section):
    method: Literal["unet", "purepath", "pixel-ilc", "needlet-ilc", "pixel-weights"] = "unet"
    width: Annotated[int, Field(ge=4, le=512)] = 48
    repeats: Annotated[int, Field(ge=1, le=16)] = 1
    regions: tuple[tuple[int, ...], ...] = PAPER_REGIONS
    needlets: Annotated[int, Field(ge=2, le=16)] = 2
    ilc_bias: Fraction = 0.004

    @field_validator("regions")
    @classmethod
    def _every_face_once(cls, regions: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
        if (
            sorted(face for region in regions for face in region) != list(range(12))
            or () in regions
        ):
            raise ValueError("must share out the faces 0 to 11, each once")
        return regions


class Schedule(Section):
    seed: Annotated[int, Field(ge=0)] = 0
    epochs: Count = 30
    skies: Count = 250  # in an epoch
    fresh: bool = True
    batch: Count = 1
    start_skies: Annotated[int, Field(ge=2)] = 100
    validation_skies: Annotated[int, Field(ge=2)] = 20
    calibration_skies: Annotated[int, Field(ge=2)] = 200
    optimiser: Literal["muon", "adam"] = "muon"
    learning_rate: Positive = 0.005
    decay: Literal["linear", "plateau"] = "linear"
    plateau_epochs: Count = 50
    plateau_factor: Fraction = 0.75
    least_learning_rate: NonNegative = 1e-6
    patience: Count = 200
    beta: NonNegative = 0.01


class Settings(Sections):
    """All settings. Each section may be given as a dict: `Settings(survey={"nside": 16})`."""

    survey: Survey = Survey()
    skies: SkySettings = SkySettings()
    model: ModelSettings = ModelSettings()
    training: Schedule = Schedule()
