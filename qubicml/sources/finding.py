"""The bright source in calibrated timelines, if they hold one."""

from dataclasses import replace

from qubicml.data.observation import Observation
from qubicml.instrument.missing_angles import is_continuous
from qubicml.sources.fit import MOTIONS, Residuals, SourceModel, fit_source
from qubicml.sources.modulation import with_modulation
from qubicml.sources.search import search

FIRST_STEPS = 4  # before the noise is known


def find_source(observation: Observation, body: str) -> tuple[SourceModel, Residuals] | None:
    """Its fit through the finest model that the settings give, and what that leaves."""
    acquisition, pointing = observation.acquisition, observation.acquisition.pointing
    settings = acquisition.settings.replace(source={"body": body})
    model = SourceModel.of(acquisition.with_settings(settings).truth)
    if is_continuous(pointing.azimuth, pointing.elevation):
        if (found := search(model, observation)[0]) is None:
            return None
        model = replace(found, gains=model.gains)
    free, residuals = (
        [MOTIONS.index("longitude"), MOTIONS.index("latitude")],
        Residuals(observation),
    )
    fit = fit_source(
        model, residuals.tod, residuals.weights(residuals.even_noise), free, FIRST_STEPS
    )
    model = with_modulation(fit.model, residuals)
    residuals = Residuals(observation, model.timelines())
    fit = fit_source(model, residuals.tod, residuals.weights(), free)
    return (fit.model, residuals) if fit.is_seen else None
