"""The public names of `operators` and `inverses`, for `qubicml` to export."""

from inverses.analytic import (
    BandSumPseudoInverse,
    HalfWavePlateInverse,
    MixingPseudoInverse,
    PolariserPseudoInverse,
    ScalingInverse,
    SpreadPseudoInverse,
)
from inverses.base import Inverse, inverts
from inverses.dynamic import AirmassInverse, BolometerInverse, ContinuousBolometerInverse
from inverses.filters import WienerFilter
from inverses.fitting.chain import derivative_test
from inverses.projection import ChebyshevInverse, MinimumErrorInverse
from inverses.solvers.chebyshev import Chebyshev
from inverses.solvers.covariance import pixel_covariance
from inverses.solvers.map_equations import MapEquations
from inverses.solvers.normal import NormalEquations, Prior
from inverses.solvers.pcg import pcg
from inverses.solvers.preconditioners import BlockJacobi, InverseCoverage, Jacobi
from inverses.solvers.solution import ConvergenceError, Solution, Status
from inverses.solvers.solver import ConjugateGradient
from inverses.solvers.stopping import Stopping
from inverses.solvers.two_level import TwoLevel
from operators.backends.devices import set_device
from operators.core.base import Adjoint, Operator
from operators.core.blocks import BlockColumn, BlockDiagonal, BlockRow, Identity, Sum
from operators.core.checks import condition_number, dot_test
from operators.core.harmonics import Harmonics
from operators.core.parameters import Constant
from operators.core.sequential import Sequential
from operators.core.spaces import ProductSpace, SkySpace, SpaceError, TimelineSpace
from operators.instrument.airmass import Airmass
from operators.instrument.bolometer import Bolometer
from operators.instrument.mixing import Mixing
from operators.instrument.peak_table import PeakTable
from operators.instrument.polarisation import HalfWavePlate, Polariser
from operators.instrument.projection import Projection
from operators.instrument.regrouping import BandSum, Embedding, SubBands
from operators.instrument.scalings import (
    Aperture,
    Atmosphere,
    DetectorIntegration,
    Filter,
    Scaling,
    Transmission,
    UnitConversion,
)
from operators.instrument.smoothing import PeakGaussian
from operators.noise.correlated import CorrelatedWeights
from operators.noise.white import WhiteWeights
