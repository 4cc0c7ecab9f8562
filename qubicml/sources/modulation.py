"""The waveform of a source that is modulated, as the detectors themselves show it."""

from dataclasses import replace

import numpy as np
import scipy  # loads its parts when they are first used, which keeps commands quick to start
from numpy.typing import NDArray

from qubicml.sources.fit import Residuals, SourceModel

HARMONICS = 7  # at most, and fewer if the samples are too slow for them
SLACK = 0.02  # in the stated frequency, within which it is measured
STEPS_PER_CYCLE = 8  # of the search, in the phase that builds up over the whole scan


def with_modulation(model: SourceModel, residuals: Residuals) -> SourceModel:
    """With the periodic `envelope` that fits best. A steady source is left as it is."""
    pointing = model.acquisition.pointing
    if not (stated := model.acquisition.settings.source.modulation_hz):
        return model
    steady = replace(model, envelope=1.0).timelines()
    weighted = steady * residuals.valid / residuals.noise.sigma.reshape(-1, 1) ** 2
    time = pointing.time - pointing.time.mean()
    excess, strength = (weighted * (residuals.tod - steady)).sum(0), (weighted * steady).sum(0)

    def weakness(frequency: float) -> float:
        return -abs(excess @ np.exp(2j * np.pi * frequency * time))

    step = 1 / (STEPS_PER_CYCLE * np.ptp(time))
    best = min(np.arange(1 - SLACK, 1 + SLACK, step / stated) * stated, key=weakness)
    options = {"xatol": step / 1000}
    bounds = best - step, best + step
    frequency = scipy.optimize.minimize_scalar(weakness, bounds=bounds, options=options).x
    count = max(min(HARMONICS, int(0.45 / (frequency * pointing.period))), 1)
    phases = 2 * np.pi * frequency * np.outer(np.arange(1, count + 1), time)
    waves: NDArray = np.r_[np.cos(phases), np.sin(phases)]
    amounts = np.linalg.lstsq(waves * strength @ waves.T, waves @ excess)[0]
    return replace(model, envelope=1 + amounts @ waves)
