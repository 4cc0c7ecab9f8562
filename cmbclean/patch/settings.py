"""The settings of a cleaner for one patch of sky."""

from typing import Annotated, Literal

from pydantic import Field

from cmbclean.settings import Schedule
from qubicml.settings import Positive, Section, Sections


class PatchModel(Section):
    method: Literal["unet", "none", "ilc", "parametric"] = "unet"
    wiener: bool = False  # after a baseline
    width: Annotated[int, Field(ge=4, le=512)] = 24


class PatchSchedule(Schedule):
    epochs: Annotated[int, Field(ge=1)] = 4
    skies: Annotated[int, Field(ge=1)] = 120
    fresh: bool = False
    start_skies: Annotated[int, Field(ge=2)] = 60
    validation_skies: Annotated[int, Field(ge=2)] = 10
    calibration_skies: Annotated[int, Field(ge=2)] = 20
    learning_rate: Positive = 0.003


class PatchSettings(Sections):
    """Each section may be given as a dict: `PatchSettings(model={"method": "ilc"})`."""

    model: PatchModel = PatchModel()
    training: PatchSchedule = PatchSchedule()
