from .cleaner import Cleaner as Cleaner
from .files import (
    load as load,
    load_patch as load_patch,
    read_settings as read_settings,
    save as save,
    save_patch as save_patch,
)
from .networks.regions import Regions as Regions
from .patch.analysis import Analysis as Analysis, PatchSpectra as PatchSpectra
from .patch.bandpowers import Bandpowers as Bandpowers
from .patch.cleaner import PatchCleaner as PatchCleaner, train_on_patch as train_on_patch
from .patch.geometry import Patch as Patch
from .patch.instrument import InstrumentSource as InstrumentSource
from .patch.likelihood import TensorRatio as TensorRatio
from .patch.modes import Modes as Modes
from .patch.settings import PatchSettings as PatchSettings, PatchSkies as PatchSkies
from .patch.skies import FastSource as FastSource
from .plots import (
    plot_densities as plot_densities,
    plot_posterior as plot_posterior,
    plot_regions as plot_regions,
    plot_spectra as plot_spectra,
    plot_spectrum as plot_spectrum,
    plot_training as plot_training,
)
from .posterior import Posterior as Posterior
from .posterior_file import write_posterior as write_posterior
from .published import read_bands as read_bands, to_resolution as to_resolution
from .scores import off_the_plane as off_the_plane, score as score, without_dipole as without_dipole
from .settings import Settings as Settings
from .skies.components import Component as Component, Galaxy as Galaxy, pysm_galaxy as pysm_galaxy
from .skies.simulator import Simulator as Simulator, Skies as Skies
from .spectra import Spectrum as Spectrum
from .sphere import pixel_window as pixel_window
from .whole_sky import WholeSkyCleaner as WholeSkyCleaner, train as train
