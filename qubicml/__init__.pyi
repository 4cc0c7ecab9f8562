from .algebra import (
    Adjoint as Adjoint,
    Airmass as Airmass,
    AirmassInverse as AirmassInverse,
    Aperture as Aperture,
    Atmosphere as Atmosphere,
    BandSum as BandSum,
    BandSumPseudoInverse as BandSumPseudoInverse,
    BlockColumn as BlockColumn,
    BlockDiagonal as BlockDiagonal,
    BlockJacobi as BlockJacobi,
    BlockRow as BlockRow,
    Bolometer as Bolometer,
    BolometerInverse as BolometerInverse,
    Chebyshev as Chebyshev,
    ChebyshevInverse as ChebyshevInverse,
    ConjugateGradient as ConjugateGradient,
    Constant as Constant,
    ContinuousBolometerInverse as ContinuousBolometerInverse,
    ConvergenceError as ConvergenceError,
    CorrelatedWeights as CorrelatedWeights,
    DetectorIntegration as DetectorIntegration,
    Embedding as Embedding,
    Filter as Filter,
    HalfWavePlate as HalfWavePlate,
    HalfWavePlateInverse as HalfWavePlateInverse,
    Harmonics as Harmonics,
    Identity as Identity,
    Inverse as Inverse,
    InverseCoverage as InverseCoverage,
    Jacobi as Jacobi,
    MapEquations as MapEquations,
    MinimumErrorInverse as MinimumErrorInverse,
    Mixing as Mixing,
    MixingPseudoInverse as MixingPseudoInverse,
    NormalEquations as NormalEquations,
    Operator as Operator,
    PeakGaussian as PeakGaussian,
    PeakTable as PeakTable,
    Polariser as Polariser,
    PolariserPseudoInverse as PolariserPseudoInverse,
    Prior as Prior,
    ProductSpace as ProductSpace,
    Projection as Projection,
    Scaling as Scaling,
    ScalingInverse as ScalingInverse,
    Sequential as Sequential,
    SkySpace as SkySpace,
    Solution as Solution,
    SpaceError as SpaceError,
    SpreadPseudoInverse as SpreadPseudoInverse,
    Status as Status,
    Stopping as Stopping,
    SubBands as SubBands,
    Sum as Sum,
    TimelineSpace as TimelineSpace,
    Transmission as Transmission,
    TwoLevel as TwoLevel,
    UnitConversion as UnitConversion,
    WhiteWeights as WhiteWeights,
    WienerFilter as WienerFilter,
    condition_number as condition_number,
    derivative_test as derivative_test,
    dot_test as dot_test,
    inverts as inverts,
    pcg as pcg,
    pixel_covariance as pixel_covariance,
    set_device as set_device,
)
from .components.model import SkyComponents as SkyComponents
from .components.result import Components as Components
from .components.separation import separate as separate
from .data.dataset import Dataset as Dataset
from .data.external import ExternalMap as ExternalMap, pixel_noise as pixel_noise
from .data.importing import import_timelines as import_timelines, import_to_file as import_to_file
from .data.model_choice import model_for_real_sky as model_for_real_sky
from .data.noise import NoiseModel as NoiseModel
from .data.observation import Observation as Observation
from .data.observation_file import (
    open_observation as open_observation,
    read_observation as read_observation,
    write_observation as write_observation,
)
from .data.pointing_file import read_pointing as read_pointing
from .data.simulation import (
    expected_maps as expected_maps,
    observe as observe,
    pixel_averages as pixel_averages,
)
from .data.simulation_file import observe_to_file as observe_to_file
from .diagnosis.page import (
    Inspection as Inspection,
    inspect as inspect,
    write_inspection as write_inspection,
)
from .diagnosis.search import diagnose as diagnose
from .errors import InputError as InputError
from .files.beams_file import write_beam_maps as write_beam_maps, write_peaks as write_peaks
from .files.components_file import write_components as write_components
from .files.errors_file import write_errors as write_errors
from .files.fit_file import read_fit as read_fit, write_fit as write_fit
from .files.maps_file import (
    write_maps as write_maps,
    write_splits as write_splits,
)
from .files.maps_reader import read_maps as read_maps
from .files.network_file import load_network as load_network, save_network as save_network
from .files.qubicsoft_output import import_pipeline as import_pipeline
from .files.settings_file import read_settings as read_settings
from .files.sky_file import (
    read_external as read_external,
    read_mask as read_mask,
    read_sky as read_sky,
)
from .fitting.calibration import calibrate as calibrate
from .fitting.parameters import Parameter as Parameter
from .fitting.plots import (
    plot_before_after as plot_before_after,
    plot_corner as plot_corner,
    plot_focal_plane as plot_focal_plane,
)
from .fitting.propagation import MapErrors as MapErrors
from .fitting.result import (
    Degeneracy as Degeneracy,
    Estimate as Estimate,
    Fit as Fit,
    Standing as Standing,
)
from .fitting.sky_dip import SkyDip as SkyDip, fit_sky_dip as fit_sky_dip
from .instrument.acquisition import Acquisition as Acquisition
from .instrument.pointing import Pointing as Pointing
from .interop.live import from_qubicsoft as from_qubicsoft
from .interop.pyoperators import (
    from_pyoperators as from_pyoperators,
    to_pyoperators as to_pyoperators,
)
from .interop.qubicsoft_layout import export_for_qubicsoft as export_for_qubicsoft
from .mapmaking.cleaning import clean as clean, estimate_noise as estimate_noise
from .mapmaking.cuts import Cuts as Cuts
from .mapmaking.equations import map_equations as map_equations
from .mapmaking.goodness import ChiSquared as ChiSquared
from .mapmaking.map_maker import MapMaker as MapMaker
from .mapmaking.maps import Maps as Maps, Split as Split, rms_error as rms_error
from .mapmaking.mistakes.search import Diagnosis as Diagnosis
from .mapmaking.model_trials import model_for_timelines as model_for_timelines
from .mapmaking.network import Network as Network
from .mapmaking.outside import prior_outside_patch as prior_outside_patch
from .mapmaking.prior import external_prior as external_prior
from .mapmaking.reconstruction import (
    network_for as network_for,
    reconstruct as reconstruct,
    reconstruct_file as reconstruct_file,
    solve_by_pcg as solve_by_pcg,
)
from .mapmaking.training import simulated_examples as simulated_examples
from .mapmaking.transfer import (
    TransferFunction as TransferFunction,
    measure_transfer as measure_transfer,
)
from .mapmaking.view import View as View
from .mapmaking.wiener import IsotropicWiener as IsotropicWiener
from .paper import PaperInverse as PaperInverse
from .pipeline.forecasting import forecast as forecast
from .pipeline.run import run as run
from .plots import plot_comparison as plot_comparison, project_patch as project_patch
from .raw.importing import import_raw as import_raw
from .raw.reading import read_raw as read_raw
from .settings import PLANCK as PLANCK, ExternalBand as ExternalBand, Settings as Settings
from .sky.cmb import cmb_spectra as cmb_spectra
from .sky.emission import Component as Component
from .sky.simulation import simulate_sky as simulate_sky
from .sources.beam_maps import measure_beams as measure_beams
from .spectra.analysis import Analysis as Analysis, PatchSpectra as PatchSpectra
from .spectra.bandpowers import Bandpowers as Bandpowers
from .spectra.cmb_powers import Spectrum as Spectrum, polarised_spectra as polarised_spectra
from .spectra.estimator import FieldPowers as FieldPowers
from .spectra.forecast import Forecast as Forecast
from .spectra.instrument import InstrumentSource as InstrumentSource
from .spectra.likelihood import (
    BestFit as BestFit,
    Likelihood as Likelihood,
    TensorRatio as TensorRatio,
)
from .spectra.null_test import NullTest as NullTest
from .spectra.patch import Patch as Patch
from .spectra.patch_file import load_patch as load_patch, save_patch as save_patch
from .spectra.polarisation import Polarisation as Polarisation
from .spectra.simulations import FastSource as FastSource, PatchSkies as PatchSkies
from .spectra.spectra_file import load_spectra as load_spectra
from .units import UNSEEN as UNSEEN
