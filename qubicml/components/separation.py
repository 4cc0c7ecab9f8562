"""From observations to maps of their components, in one call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from inverses.fitting.spectral import Fitted, SpectralFit
from inverses.solvers.covariance import pixel_covariance
from inverses.solvers.solution import Callback, Status
from inverses.solvers.stopping import Stopping
from qubicml.components.chains import component_chain
from qubicml.components.model import PIVOT_GHZ, SkyComponents
from qubicml.components.result import Components, Estimate, ExternalFit
from qubicml.components.separator import Separator
from qubicml.components.spectra import ChannelSpectra, require_separable
from qubicml.data.dataset import Dataset
from qubicml.data.external import ExternalMap
from qubicml.data.splits import halves, require_splits
from qubicml.errors import InputError
from qubicml.instrument.bands import MapBand, SubBand
from qubicml.mapmaking.cleaning import cleaned, with_estimated_noise
from qubicml.mapmaking.cuts import Cuts
from qubicml.mapmaking.equations import map_equations
from qubicml.mapmaking.goodness import ChiSquared
from qubicml.mapmaking.map_maker import Sources
from qubicml.mapmaking.maps import Maps, Split
from qubicml.mapmaking.mistakes.absorbed import absorbed_mistake
from qubicml.settings import SolverSettings
from qubicml.sky.emission import CO_LINE_GHZ

# A combination of parameters is undetermined if its variance stays above this share of the prior's,
# and so is a parameter that has more than this share in such combinations.
UNDETERMINED_VARIANCE, UNDETERMINED_SHARE = 0.25, 0.1


@torch.no_grad()
def separate(
    observations: Sources,
    components: str | Sequence[str] = ("cmb", "dust"),
    fit: str | Sequence[str] = (),
    *,
    external: Sequence[ExternalMap] | None = None,
    splits: Sequence[str] = (),
    solver: SolverSettings | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Components:
    """The components of an `Observation`, a `Dataset`, or what makes one. Check their `status`.

    Args:
        components: some of "cmb", "dust", "synchrotron" and "co".
        fit: what is fitted with them, such as "beta_dust".
        external: other instruments' maps; by default those that the observations hold.
        splits: ways to halve the data. Each half is solved with the spectra of the whole.
        options: the further fields of `SkyComponents`.
    """
    model = SkyComponents.of(components=components, fit=fit, **options)
    dataset = _with_same_sub_bands(Dataset.of(observations))
    external = dataset.external if external is None else external
    _require_suitable(dataset, model)
    require_splits(dataset, splits)
    stopping = Stopping(**dict(solver or dataset.acquisition.settings.solver))
    chain, noisy = partial(component_chain, model), dataset.noisy
    dataset = with_estimated_noise(dataset, chain) if noisy else _weighted_evenly(dataset, model)
    separator = Separator(dataset, model, external, stopping, callback)
    if noisy and dataset.cleans and None in dataset.repairs and separator.shows_faults():
        dataset = cleaned(dataset, partial(chain, gains=separator.trusted_gains))
        if any(dataset.repairs):
            separator = Separator(dataset, model, external, stopping, callback)
    fitted = separator.fitted
    result = _result(separator, fitted, noisy)
    pairs = {x: _split(separator, fitted, x, noisy) for x in dict.fromkeys(splits)}
    return replace(result, splits=pairs)


def _with_same_sub_bands(dataset: Dataset) -> Dataset:
    """Files of a continuous sky may have been given different numbers of them: all get the most."""
    cuts = [member.acquisition(0, 1).instrument.sub_bands for member in dataset.members]
    others = [x for x, cut in zip(dataset.members, cuts, strict=True) if cut != cuts[0]]
    if not others:
        return dataset
    if not dataset.acquisition.settings.sky.continuous or len(set(map(len, cuts))) == 1:
        raise InputError(f"{others[0].name} has other sub-bands than {dataset.members[0].name}")
    finest = {"sub_bands": max(map(len, cuts))}
    return _with_same_sub_bands(
        dataset.with_acquisitions(lambda x: x.with_settings(x.settings.replace(instrument=finest)))
    )


def _require_suitable(dataset: Dataset, model: SkyComponents) -> None:
    acquisition = dataset.acquisition
    if acquisition.settings.instrument.type == "single":
        raise InputError(
            "these timelines are modelled at a single frequency, so they hold no spectrum: "
            "components need the instrument.type 'MB', 'DB' or 'UWB', with several sub_bands"
        )
    require_separable(model, acquisition.instrument.sub_bands)
    if "gains" in model.fit and len({member.tod_shape[:2] for member in dataset.members}) > 1:
        raise InputError("gains can be fitted only to observations with the same detectors")


def _weighted_evenly(dataset: Dataset, model: SkyComponents) -> Dataset:
    """Timelines that state no noise are given that of 1 µK through the brightest peak."""
    gain = map_equations(dataset, chain=partial(component_chain, model)).gain
    return dataset.with_noise([x and replace(x, sigma=x.sigma + gain) for x in dataset.noise])


def _maps(
    separator: Separator, fit: SpectralFit, fitted: Fitted, goodness: ChiSquared, noisy: bool
) -> Maps:
    spectra, equations = separator.spectra, fitted.equations
    covariance = pixel_covariance(equations, fit.preconditioner)
    strength = spectra.strength_at(spectra.values(fitted.vector))
    fwhm = np.radians([spectra.beams.fwhm_deg(strength)])
    frequencies = [CO_LINE_GHZ if x == "co" else PIVOT_GHZ for x in separator.model.components]
    bands = [MapBand.of([SubBand(0, x, 0)], fwhm, np.ones(1)) for x in frequencies]
    maps = Maps.of(fitted.solution, equations, covariance, goodness, bands, noisy)
    if fit is separator.fit and maps.status is Status.CONVERGED:
        sky = fitted.solution.sky
        known = equations, sky, covariance, equations.sub_bands(sky)
        maps = maps.spoiled_by(absorbed_mistake(separator.dataset, *known))
    return replace(
        maps,
        method=f"components, {separator.model.maps}",
        solved_seen=maps.solved_seen & (maps.coverage_seen > 0).any(0),
        astrometry=separator.dataset.acquisition.pointing.astrometry,
        cuts=Cuts.of(separator.dataset, goodness.samples, equations.zero_level_lost),
    )


def _result(separator: Separator, fitted: Fitted, noisy: bool) -> Components:
    spectra, equations = separator.spectra, fitted.equations
    maps = _maps(separator, separator.fit, fitted, separator.goodness[0], noisy)
    added = maps.chi_squared.added_variance(1)[0]
    shifts = fitted.shifts * added**0.5
    columns = shifts.flatten(1, 2).permute(2, 1, 0)
    frequencies = np.array([x.weights @ x.frequencies_ghz for x in spectra.channels])
    others = equations.channels.split(equations.skies(fitted.solution.sky))[1]
    seen = torch.from_numpy(maps.solved_seen.any(0))
    sums = separator.external.pixel_chi_squared(others)[..., seen].sum((1, 2)).tolist()
    counts = separator.external.weights[..., seen].count_nonzero((1, 2)).tolist()
    rows = zip(frequencies[spectra.sub_bands :], sums, counts, strict=True)
    external = [ExternalFit(nu, total / max(count, 1), count) for nu, total, count in rows]
    solution, gains = maps.solution, separator.gains
    if solution.status is Status.CONVERGED and any(x.misfits for x in external):
        solution = replace(solution, status=Status.MISFIT)
    if gains is not None:
        gains = gains * spectra.plane_gains(spectra.values(fitted.vector))[:, None]
    covariance = spectra.root @ fitted.covariance @ spectra.root * added
    changes = {
        "solution": solution,
        "covariance_seen": maps.covariance_seen + (columns @ columns.mT).numpy() * noisy,
    }
    return Components(
        **vars(maps) | changes,
        model=separator.model,
        fitted=_estimates(spectra, fitted, covariance),
        fitted_covariance=covariance,
        shifts_seen=shifts.numpy(),
        mixing=spectra.matrix(fitted.vector)[:, :, 0],
        channel_frequencies=frequencies,
        regions_seen=separator.regions,
        coarse_pixels=separator.coarse_pixels,
        gains=gains,
        external=external,
    )


def _estimates(spectra: ChannelSpectra, fitted: Fitted, covariance: NDArray) -> dict[str, Estimate]:
    variances, axes = np.linalg.eigh(fitted.covariance)
    loose = np.square(axes[:, variances > UNDETERMINED_VARIANCE]).sum(1) > UNDETERMINED_SHARE
    trail = [spectra.values(vector) for vector in fitted.trail]
    return {
        name: Estimate(
            trail[-1][name],
            covariance[np.ix_(own, own)],
            loose[own],
            np.array([x[name] for x in trail]),
        )
        for name, own in spectra.by_name(np.arange(spectra.count)).items()
    }


def _split(separator: Separator, fitted: Fitted, name: str, noisy: bool) -> Split:
    chain, pixels = partial(component_chain, separator.model), separator.space.pixel_numbers
    parts = []
    for half, external in zip(
        halves(separator.dataset, name), separator.external.halves(), strict=True
    ):
        plain = map_equations(half, chain=chain, pixels=pixels)
        equations = separator.equations_of(half, external, plain, fitted.vector)
        fit = SpectralFit(separator.spectra, equations, separator.stopping)
        point = fit.at(fitted.vector, guess=fitted.solution.sky)
        own = fitted._replace(equations=point.equations, solution=fit.solution(point.sky))
        parts.append(_maps(separator, fit, own, separator.examined(own)[0], noisy))
    return Split(*parts)
