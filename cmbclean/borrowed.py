"""Names from the packages below that `cmbclean` offers too, since its users need them."""

from operators.core.windows import pixel_window as pixel_window
from qubicml.sky.emission import Component as Component
from qubicml.sky.source import Skies as Skies
from qubicml.spectra.analysis import Analysis as Analysis, PatchSpectra as PatchSpectra
from qubicml.spectra.bandpowers import Bandpowers as Bandpowers
from qubicml.spectra.instrument import InstrumentSource as InstrumentSource
from qubicml.spectra.likelihood import TensorRatio as TensorRatio
from qubicml.spectra.patch import Patch as Patch
from qubicml.spectra.patch_file import load_patch as load_patch, save_patch as save_patch
from qubicml.spectra.simulations import FastSource as FastSource, PatchSkies as PatchSkies
