"""The public names of `operators` and `inverses`, for `qubicml` to export."""

from inverses.analytic import (
    BandSumPseudoInverse,
    HalfWavePlateInverse,
    PolariserPseudoInverse,
    ScalingInverse,
    SpreadPseudoInverse,
)
from inverses.base import Inverse, inverts
from inverses.chebyshev import ChebyshevInverse
from inverses.conjugate import ConvergenceError, Solution, Status
from inverses.dynamic import BolometerInverse, ContinuousBolometerInverse
from inverses.minimum_error import MinimumErrorInverse
from inverses.normal import Prior
from inverses.pcg import pcg
from operators.base import Adjoint, Operator
from operators.bolometer import Bolometer
from operators.checks import condition_number, dot_test
from operators.correlated_weights import CorrelatedWeights
from operators.passes import set_device
from operators.peak_table import PeakTable
from operators.polarisation import HalfWavePlate, Polariser
from operators.projection import Projection
from operators.regrouping import BandSum, Embedding, SubBands
from operators.scalings import (
    Aperture,
    Atmosphere,
    DetectorIntegration,
    Filter,
    Scaling,
    Transmission,
    UnitConversion,
)
from operators.sequential import Sequential
from operators.smoothing import PeakGaussian
from operators.spaces import SkySpace, SpaceError, TimelineSpace
from operators.weights import WhiteWeights
