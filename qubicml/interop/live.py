"""Taking over an acquisition from a qubicsoft that runs in this same environment."""

from typing import Any

from qubicml.data.pointing_file import pointing_from_fields
from qubicml.files.qubicsoft_dict import settings_from_dict
from qubicml.instrument.acquisition import Acquisition
from qubicml.instrument.hardware import Hardware
from qubicml.interop.export_qubicsoft import describe


def from_qubicsoft(acquisition: Any) -> Acquisition:
    """The same forward model as a live `QubicAcquisition` or `QubicInstrumentType`."""
    given, pointing, hardware = describe(acquisition)
    settings = settings_from_dict(given)
    return Acquisition(
        settings, pointing_from_fields(pointing, settings), Hardware.model_validate(hardware)
    )
