from .borrowed import (
    Analysis as Analysis,
    Bandpowers as Bandpowers,
    Component as Component,
    FastSource as FastSource,
    InstrumentSource as InstrumentSource,
    Patch as Patch,
    PatchSkies as PatchSkies,
    PatchSpectra as PatchSpectra,
    Skies as Skies,
    TensorRatio as TensorRatio,
    load_patch as load_patch,
    pixel_window as pixel_window,
    save_patch as save_patch,
)
from .cleaner import Cleaner as Cleaner
from .files import load as load, read_settings as read_settings, save as save
from .networks.regions import Regions as Regions
from .patch.cleaner import PatchCleaner as PatchCleaner, train_on_patch as train_on_patch
from .patch.settings import PatchSettings as PatchSettings
from .plots import (
    plot_densities as plot_densities,
    plot_posterior as plot_posterior,
    plot_regions as plot_regions,
    plot_spectra as plot_spectra,
    plot_spectrum as plot_spectrum,
    plot_training as plot_training,
)
from .posterior import Posterior as Posterior, Spectrum as Spectrum
from .posterior_file import write_posterior as write_posterior
from .scores import off_the_plane as off_the_plane, score as score, without_dipole as without_dipole
from .settings import Settings as Settings
from .whole_sky.cleaner import WholeSkyCleaner as WholeSkyCleaner, train as train
from .whole_sky.galaxy import Galaxy as Galaxy, pysm_galaxy as pysm_galaxy
from .whole_sky.published import read_bands as read_bands, to_resolution as to_resolution
from .whole_sky.simulator import Simulator as Simulator
