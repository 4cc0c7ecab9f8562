"""What the sky is taken to be made of, and what is to be fitted."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from qubicml.errors import InputError
from qubicml.settings import Nside, Section
from qubicml.sky.foregrounds import DUST, SYNCHROTRON

Name = Literal["cmb", "dust", "synchrotron", "co"]
Fittable = Literal[
    "beta_dust",
    "beta_synchrotron",
    "temperature_dust",
    "spectrum_dust",
    "spectrum_synchrotron",
    "gains",
    "offsets",
]
#: The continuum's maps are its emission at this frequency.
PIVOT_GHZ = 150.0


class SkyComponents(Section):
    """The arguments of `separate` that describe the sky. docs/components.md explains them."""

    components: Annotated[tuple[Name, ...], Field(min_length=1)] = ("cmb", "dust")
    fit: tuple[Fittable, ...] = ()
    beta_dust: Annotated[float, Field(ge=0, le=4)] = DUST.index
    beta_synchrotron: Annotated[float, Field(ge=-6, le=0)] = SYNCHROTRON.index
    temperature_dust: Annotated[float, Field(ge=10, le=100)] = 20.0
    index_nside: Annotated[Nside, Field(le=16)] | None = None
    bins: Annotated[int, Field(ge=1)] | None = None
    beams: bool | None = None
    maps: Literal["marginalised", "profiled"] = "marginalised"

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        """With an `InputError` of one line for arguments that are wrong."""
        try:
            return cls(**arguments)
        except ValidationError as failure:
            error = failure.errors()[0]
        where = f"{error['loc'][0]} = {error['input']!r}: " if error["loc"] else ""
        raise InputError(where + error["msg"].removeprefix("Value error, "))

    @field_validator("components", "fit", mode="before")
    @classmethod
    def _split_at_commas(cls, names: Any) -> Any:
        if not isinstance(names, str):
            return names
        return [name.strip().lower() for name in names.split(",") if name.strip()]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for names in self.components, self.fit:
            if len(set(names)) < len(names):
                raise ValueError(f"a name is given twice in {','.join(names)}")
        for name in self.fit:
            if (owner := name.partition("_")[2]) and owner not in self.components:
                raise ValueError(f"{name} cannot be fitted, since {owner} is not a component")
        kinds = {name.partition("_")[0] for name in self.fit}
        if self.index_nside and "beta" not in kinds:
            raise ValueError("index_nside needs beta_dust or beta_synchrotron to be fitted")
        if self.bins and "spectrum" not in kinds:
            raise ValueError("bins needs spectrum_dust or spectrum_synchrotron to be fitted")
        return self
