"""The stages of a run. Each reads the files of those before it, so a resumed run is the same."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.typing import NDArray

import cmbclean
import qubicml
from qubicml.atomic import TEMPORARY
from qubicml.data.external import ExternalMap
from qubicml.data.observation_file import ObservationFile
from qubicml.data.simulation import nside_of
from qubicml.diagnosis.search import explained_failure
from qubicml.errors import InputError
from qubicml.files.healpix_fits import write_skies
from qubicml.instrument.calibration_files import load_hardware
from qubicml.mapmaking.outside import own_prior, prior_outside_patch
from qubicml.pipeline.checks import check_timelines
from qubicml.pipeline.ledger import Ledger, write_text
from qubicml.pipeline.result import result_of
from qubicml.pipeline.simulating import simulate
from qubicml.ranks import world
from qubicml.settings import Free, LikelihoodSettings, Settings
from qubicml.spectra.analysis import BASELINES, require_bins
from qubicml.spectra.cmb_powers import temperature_spectra
from qubicml.spectra.forecast import likelihood_for
from qubicml.spectra.instrument import SYSTEMATICS_DRAWS
from qubicml.spectra.patch import require_cleanable
from qubicml.spectra.polarisation import is_pixelated
from qubicml.spectra.response import smooth_nside
from qubicml.spectra.spectra_file import Spectra, save_spectra
from qubicml.units import missing

OUTPUTS = {
    "simulation": ["observation.h5", "truth.fits", "external.fits"],
    "calibration": ["fit.json"],
    "maps": ["maps.fits", "network.h5"],
    "components": ["components.fits"],
    "spectra": ["spectra.safetensors", "result.json"],
    "noise": ["patch.safetensors", "halves.fits"],
    "training": ["cleaner.safetensors"],
    "cleaning": ["cmb.fits"],
    "report": ["report.html"],
}
# The stages that pass over the samples, which all ranks share. The first does the others alone.
SHARED = ("simulation", "calibration", "maps", "components", "spectra", "noise")
FOR_THE_CLEANER = ("noise", "training", "cleaning")
# By how much the dust's index in Q and U may differ from that in I, which rules a separation's.
INDEX_DIFFERENCE = 0.05
DRAWS = 200


def run(
    settings: Settings,
    folder: str | PathLike,
    overwrite: bool = False,
    device: str = "cpu",
    announce: Callable[[str, str], None] = lambda stage, outcome: None,
    memory_gib: float | None = None,
) -> dict[str, Any]:
    """Do each stage that is not up to date in `folder`, and return what `result.json` holds.

    `announce` is called with a stage's name as it starts, and with its outcome as it ends.
    Under MPI, call it on all ranks.
    """
    settings = settings.seeded()
    folder, chosen = Path(folder), settings.run
    stored = qubicml.Dataset(chosen.observations, memory_gib) if chosen.observation else None
    observed = stored.acquisition.settings if stored else settings
    require_cleanable(observed, chosen.external)
    require_bins(observed.sky.nside, chosen.ell_min, chosen.bin_width)
    qubicml.SkyComponents.of(**settings.sky_components)
    if not isinstance(settings.likelihood.r, Free):
        raise InputError("likelihood.r is fixed, so there is no r to give")
    if any((band.map is None) != (chosen.observation is None) for band in chosen.external):
        raise InputError("an external band needs a map with run.observation, and none without it")
    with ExitStack() as held:
        ledger = None

        def open_ledger() -> None:
            nonlocal ledger
            folder.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(folder / ".lock", blocking=False))
            except Timeout:
                raise InputError(f"another run is at work in {folder}") from None
            for left_by_a_kill in folder.glob(TEMPORARY):
                left_by_a_kill.unlink()
            ledger = Ledger(folder, settings.model_dump(mode="json"), overwrite, announce)

        world().on_leader(open_ledger)
        Run(settings, observed, folder, device, memory_gib).complete(cast(Ledger, ledger))
    return json.loads((folder / "result.json").read_text("utf-8"))


class Run:
    """`observed` are the settings that the first observation was made with."""

    def __init__(
        self,
        settings: Settings,
        observed: Settings,
        folder: Path,
        device: str,
        memory_gib: float | None,
    ) -> None:
        self.settings, self.observed, self.chosen = settings, observed, settings.run
        self.folder, self.device, self.memory_gib = folder, device, memory_gib
        self.simulated = self.chosen.observation is None
        self.observation_files = list(self.chosen.observations) or [folder / "observation.h5"]
        self.details: dict[str, Any] = {}
        self.ranks = world()

    def complete(self, ledger: Ledger) -> None:
        """Only the first rank has the `ledger`."""
        chosen, given = self.chosen, self.settings.model_dump(mode="json")

        wanted = {"simulation": self.simulated, "calibration": chosen.fit}
        wanted |= {"components": chosen.components} | dict.fromkeys(FOR_THE_CLEANER, chosen.cleaner)
        outputs = {name: made for name, made in OUTPUTS.items() if wanted.get(name, True)}
        if self.simulated and not chosen.external:
            outputs["simulation"] = outputs["simulation"][:-1]

        def keys(*names: str) -> dict[str, Any]:
            return {name: given["run"][name] for name in names}

        def files(*stages: str) -> list[Path]:
            return [self.folder / name for stage in stages for name in outputs.get(stage, ())]

        data = [*self.observation_files, *files("calibration")]
        truth = files("simulation")[1:]
        external = [band.map for band in chosen.external], keys("external"), truth
        sky = keys(
            "seed", "r", "foregrounds", "pysm", "dust_index_scatter", "detector_scatter", "external"
        )
        hardware = self.simulated and load_hardware(self.settings).model_dump_json()
        inputs = {
            "simulation": [
                given | {"run": sky, "solver": None, "likelihood": None, "separation": None},
                hardware,
                chosen.external and smooth_nside(chosen.ell_max),
            ],
            "calibration": [*self.observation_files, keys("fit")],
            "maps": [data, self.solver.model_dump(), chosen.outside_patch and external],
            "components": [
                data,
                files("maps"),
                external,
                self.settings.sky_components,
                given["likelihood"],
            ],
            "spectra": [
                data,
                files("maps", "components"),
                external,
                given["likelihood"],
                keys("seed", "ell_min", "ell_max", "bin_width", "pixel_window"),
            ],
            "noise": [
                data,
                files("maps"),
                keys("seed", "external", "instrument_skies", "pixel_window"),
            ],
            "training": [files("noise")[:1], keys("seed", "training_skies", "epochs")],
            "cleaning": [files("maps", "noise", "training"), external, keys("seed")],
            "report": [data, files("maps", "components", "spectra", *FOR_THE_CLEANER), given],
        }
        alone = self.ranks.on_leader
        alone(lambda: ledger.claim(outputs, self.observation_files))
        self.versions = alone(lambda: ledger.about["versions"])

        def do(name: str) -> Any:
            if fingerprint := alone(lambda: ledger.begin(name, inputs[name], outputs[name])):
                stage = partial(getattr(self, name), fingerprint)
                details = stage() if name in SHARED else alone(stage)
                alone(lambda: ledger.end(name, fingerprint, details))
            return alone(lambda: ledger.stages[name]["details"])

        try:
            for name in outputs:
                self.details[name] = do(name)
        except qubicml.ConvergenceError:
            # An r from earlier inputs must not pass for this run's.
            stale = files("report", *["spectra"] * ("spectra" not in self.details))
            for path in [] if self.ranks.rank else stale:
                path.unlink(missing_ok=True)
            raise

    @property
    def solver(self) -> Any:
        stated = "solver" in self.settings.model_fields_set
        return (self.settings if stated else self.observed).solver

    @property
    def fit(self) -> Any:
        return qubicml.read_fit(self.folder / "fit.json") if self.chosen.fit else None

    @cached_property
    def dataset(self) -> qubicml.Dataset:
        """With the fitted instrument."""
        dataset, fit = qubicml.Dataset(self.observation_files, self.memory_gib), self.fit
        return dataset.with_acquisitions(fit.apply) if fit else dataset

    @cached_property
    def solved(self) -> tuple[qubicml.MapMaker, qubicml.Maps]:
        """A resumed run solves again, since no file holds all the unknowns of the sky's model."""
        dataset = self.dataset
        outside = self.chosen.outside_patch
        prior = (
            prior_outside_patch(dataset, self.coarse_external) if outside else own_prior(dataset)
        )
        maker = qubicml.MapMaker(dataset, prior=prior, solver=self.solver)
        maps = maker.reconstruct()
        return maker.that_made(maps), maps

    @cached_property
    def pixelated(self) -> bool:
        window, seeded = (
            self.chosen.pixel_window,
            ObservationFile(self.observation_files[0]).seed is not None,
        )
        return (
            is_pixelated(self.acquisition, self.simulated or seeded)
            if window is None
            else not window
        )

    @property
    def likelihood(self) -> LikelihoodSettings:
        """After a separation: with its components and, unless one is stated, its dust's index."""
        settings, names = self.settings.likelihood, self.chosen.components
        if not names:
            return settings
        found = self.details["components"]["fitted"].get("beta_dust")
        if found and "dust_index" not in settings.model_fields_set:
            prior = Free(mean=found[0], sigma=np.hypot(found[1], INDEX_DIFFERENCE))
            settings = settings.model_copy(update={"dust_index": prior})
        return likelihood_for(settings, [name for name in names if name != "co"])

    @property
    def acquisition(self) -> qubicml.Acquisition:
        return ObservationFile(self.observation_files[0]).acquisition(0, 1)

    @cached_property
    def patch(self) -> qubicml.Patch:
        """With white noise, until the stage `noise` measures it."""
        maps = qubicml.read_maps(self.folder / "maps.fits")
        return qubicml.Patch.of(self.acquisition, maps, self.chosen.external, not self.pixelated)

    @cached_property
    def source(self) -> cmbclean.FastSource:
        patch = cmbclean.load_patch(self.folder / "patch.safetensors")
        return cmbclean.FastSource(patch, seed=self.chosen.seed)

    def tables(self, name: str, first: int, count: int) -> NDArray:
        """Whole skies (table, IQU, pixel) from a file of the run."""
        bands = range(first, first + count)
        return np.array([qubicml.read_sky(self.folder / name, band=band) for band in bands])

    @cached_property
    def fine_external(self) -> list[ExternalMap]:
        """Those of the settings, in pixels as small as the spectra need and the files allow."""
        bands, nside, found = self.chosen.external, self.observed.sky.nside, []
        for number, band in enumerate(bands):
            if self.simulated:
                sky = qubicml.read_sky(self.folder / "external.fits", band=number)
            else:
                sky = qubicml.read_sky(str(band.map), None, band.unit, band.frequency_ghz)
            if (native := nside_of(sky)) < nside:
                raise InputError(
                    f"{band.map}: its nside {native} is coarser than the maps' {nside}"
                )
            wanted = (
                nside
                if self.pixelated
                else min(max(nside, smooth_nside(self.chosen.ell_max)), native)
            )
            found.append(ExternalMap.of(band, qubicml.pixel_averages(sky, wanted)))
        return found

    @property
    def external(self) -> list[NDArray]:
        """Their skies in the maps' pixels."""
        return [qubicml.pixel_averages(x.sky, self.observed.sky.nside) for x in self.fine_external]

    @property
    def coarse_external(self) -> list[ExternalMap]:
        """In the maps' pixels, and followed by those that came with the observations."""
        return [*map(ExternalMap.of, self.chosen.external, self.external), *self.dataset.external]

    @property
    def halves(self) -> NDArray:
        """(2, map, IQU, pixel of the patch)."""
        count = self.observed.instrument.maps
        skies = self.tables("halves.fits", 0, 2 * count)[..., self.patch.pixels]
        return skies.reshape(2, count, 3, -1)

    @property
    def true_cmb(self) -> NDArray:
        whole = self.tables("truth.fits", self.observed.instrument.maps, 1)[0]
        return whole[:, self.patch.pixels]

    def simulation(self, fingerprint: str) -> None:
        paths = [self.folder / name for name in OUTPUTS["simulation"]]
        simulate(self.settings, paths, self.memory_gib)

    def calibration(self, fingerprint: str) -> None:
        dataset = qubicml.Dataset(self.observation_files, self.memory_gib)
        fit = qubicml.calibrate(dataset, self.chosen.fit)
        if not fit.converged:
            raise qubicml.ConvergenceError("the fit did not converge: try `qubicml calibrate`")
        self.ranks.on_leader(lambda: qubicml.write_fit(self.folder / "fit.json", fit, True))

    def maps(self, fingerprint: str) -> dict[str, Any]:
        if not self.dataset.noisy:
            raise InputError("the noise is zero, so there is nothing to weigh the bands by")
        (maker, maps), path = self.solved, self.folder / "maps.fits"
        self.ranks.on_leader(lambda: qubicml.write_maps(path, maps, overwrite=True))
        if maps.solution.failed:
            raise qubicml.ConvergenceError(f"{path} {explained_failure(maker.dataset, maps)}")
        qubicml.save_network(self.folder / "network.h5", maker, overwrite=True)
        summary = f"{maps.solution}; reduced χ² {maps.chi_squared.reduced:.4g}"
        return {"solution": summary, "history": maps.history, "cuts": str(maps.cuts)}

    def components(self, fingerprint: str) -> dict[str, Any]:
        names, (maker, _) = self.chosen.components, self.solved
        fit = [
            f"beta_{name}"
            for name in ("dust", "synchrotron")
            if name in names
            and isinstance(getattr(self.settings.likelihood, f"{name}_index"), Free)
        ]
        external, path = self.coarse_external, self.folder / "components.fits"
        options: Any = {"fit": fit} | self.settings.sky_components
        found = qubicml.separate(maker.dataset, external=external, solver=self.solver, **options)
        self.ranks.on_leader(lambda: qubicml.write_components(path, found, overwrite=True))
        if found.failure:
            raise qubicml.ConvergenceError(f"{path} {found.failure}")
        measured = found.fitted.keys() - found.undetermined
        fitted = {name: found.parameter(name) for name in fit if name in measured}
        return {"fitted": fitted, "chi_squared": found.chi_squared.reduced}

    def spectra(self, fingerprint: str) -> None:
        (maker, maps), likelihood = self.solved, self.likelihood
        settings = self.settings.replace(run={"pixel_window": not self.pixelated})
        settings = settings.model_copy(update={"likelihood": likelihood})
        external = [*self.fine_external, *self.dataset.external]
        polarisation = qubicml.Polarisation(maker, maps, external, settings)
        checks = check_timelines(maker, maps.solution.sky, polarisation)
        if failures := self.ranks.from_leader(checks.pop("failures")):
            raise qubicml.ConvergenceError(f"no r is given, since {'; and '.join(failures)}")
        powers, doubts = polarisation.powers, checks.pop("doubts")
        if self.fit:
            powers = polarisation.powers_allowing_for(self._calibration_errors())
            doubts += self.fit.warnings
        fit, patch = qubicml.Likelihood(powers, likelihood).fit(), self.patch
        cmb = temperature_spectra(patch, maps.sky[..., patch.pixels], powers.edges)
        spectra = Spectra(powers, cmb | qubicml.polarised_spectra(powers, fit.values))
        if not self.ranks.rank:
            save_spectra(self.folder / "spectra.safetensors", spectra, overwrite=True)
            result = result_of(spectra, fit, checks, doubts)
            write_text(self.folder / "result.json", json.dumps(result, indent=1))

    def _calibration_errors(self) -> list[Any]:
        """The timelines of some draws of the error that the calibration leaves in Q and U."""
        maker, draws = self.solved[0], []
        errors, equations = qubicml.MapErrors(self.fit, maker.dataset, maker), maker.equations
        for generator in np.random.default_rng(self.chosen.seed).spawn(SYSTEMATICS_DRAWS):
            sky = errors.draw(generator)[..., equations.space.pixel_numbers]
            sky = np.where(missing(sky), 0, sky) * [[0], [1], [1]]
            vector = equations.from_maps(torch.from_numpy(sky).reshape(equations.map_space.shape))
            draws.append(equations.observed(vector))
        return draws

    def noise(self, fingerprint: str) -> None:
        chosen, folder, (maker, _) = self.chosen, self.folder, self.solved
        if maker.prior:
            # The prior holds the true sky, which the simulated ones do not share.
            maker = qubicml.MapMaker(maker.dataset, solver=self.solver)
        source = qubicml.InstrumentSource(maker, self.patch, seed=chosen.seed)
        halves = source.reconstruct_halves(maker.dataset.read)
        errors = self.fit and qubicml.MapErrors(self.fit, maker.dataset, maker)
        patch = source.measured_patch(chosen.instrument_skies, errors)
        if not self.ranks.rank:
            pairs = np.ndindex(halves.shape[:2])
            tables = {f"HALF{half}_BAND{band}": halves[half, band] for half, band in pairs}
            write_skies(folder / "halves.fits", tables, patch.nside, patch.pixels, overwrite=True)
            cmbclean.save_patch(folder / "patch.safetensors", patch, overwrite=True)

    def training(self, fingerprint: str) -> None:
        count = self.chosen.training_skies
        schedule = dict(seed=self.chosen.seed, epochs=self.chosen.epochs, skies=count)
        shares = dict(start_skies=2, validation_skies=12, calibration_skies=6)
        schedule |= {name: max(count // share, 2) for name, share in shares.items()}
        settings = cmbclean.PatchSettings(training=schedule)  # type: ignore[arg-type]
        kept = self.folder / f".{fingerprint[:16]}.checkpoint"
        cleaner = cmbclean.train_on_patch(
            self.source, settings, checkpoint=kept, device=self.device
        )
        cmbclean.save(self.folder / "cleaner.safetensors", cleaner, overwrite=True)
        for checkpoint in self.folder.glob(f".{'?' * 16}.checkpoint"):
            checkpoint.unlink()

    def cleaning(self, fingerprint: str) -> dict[str, Any]:
        """Returns its doubts and, for a simulation, each method's RMS error in I and in Q and U."""
        cleaner, patch = cmbclean.load(self.folder / "cleaner.safetensors"), self.source.patch
        maps = patch.select(qubicml.read_maps(self.folder / "maps.fits"), self.external)
        posterior = cleaner.to(self.device).clean(maps, DRAWS, self.chosen.seed)
        cmbclean.write_posterior(self.folder / "cmb.fits", posterior, cleaner, overwrite=True)
        if not self.simulated:
            return {"doubts": posterior.doubts, "errors": {}}
        means, true = {"cleaner": posterior.mean, "zero map": 0 * posterior.mean}, self.true_cmb
        for method in BASELINES:
            settings = cmbclean.PatchSettings(model={"method": method})  # type: ignore[arg-type]
            means[method] = cmbclean.PatchCleaner(patch, settings).moments(maps[None])[0].mean
        errors = {x: qubicml.rms_error(mean, true, patch.deep[None]) for x, mean in means.items()}
        return {"doubts": posterior.doubts, "errors": {x: y[0].tolist() for x, y in errors.items()}}

    def report(self, fingerprint: str) -> None:
        from qubicml.pipeline.report import report

        write_text(self.folder / "report.html", report(self))
