"""The stages of a run. Each reads the files of those before it, so a resumed run is the same."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

import cmbclean
import qubicml
from qubicml.atomic import TEMPORARY
from qubicml.data.observation_file import ObservationFile
from qubicml.diagnosis.search import explained_failure
from qubicml.errors import InputError
from qubicml.files.healpix_fits import write_skies
from qubicml.instrument.calibration_files import load_hardware
from qubicml.pipeline.checks import check_maps
from qubicml.pipeline.ledger import Ledger, write_text
from qubicml.pipeline.simulating import simulate
from qubicml.ranks import world
from qubicml.settings import Settings
from qubicml.spectra.analysis import BASELINES, require_bins
from qubicml.spectra.bandpowers import SPECTRA
from qubicml.spectra.patch import require_cleanable

OUTPUTS = {
    "simulation": ["observation.h5", "truth.fits"],
    "calibration": ["fit.json"],
    "maps": ["maps.fits", "network.h5"],
    "noise": ["patch.safetensors", "halves.fits"],
    "checks": [],
    "training": ["cleaner.safetensors"],
    "cleaning": ["cmb.fits"],
    "spectra": ["result.json"],
    "report": ["report.html"],
}
# The stages that pass over the samples, which all ranks share. The first does the others alone.
SHARED = ("simulation", "calibration", "maps", "noise", "checks")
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
    seeds = {name: getattr(settings, name).seed for name in ("scan", "noise")}
    settings = settings.replace(
        **{name: {"seed": settings.run.seed} for name, seed in seeds.items() if seed is None}
    )
    folder, chosen = Path(folder), settings.run
    stored = qubicml.Dataset(chosen.observations, memory_gib) if chosen.observation else None
    observed = stored.acquisition.settings if stored else settings
    require_cleanable(observed, chosen.external)
    require_bins(observed.sky.nside, chosen.ell_min, chosen.bin_width)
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

        def keys(*names: str) -> dict[str, Any]:
            return {name: given["run"][name] for name in names}

        def files(*stages: str) -> list[Path]:
            return [self.folder / name for stage in stages for name in OUTPUTS[stage]]

        data = [*self.observation_files, *(files("calibration") if chosen.fit else [])]
        truth = files("simulation")[1:] if self.simulated else []
        external = [band.map for band in chosen.external], keys("external"), truth
        sky = keys("seed", "r", "pysm", "dust_index_scatter", "detector_scatter", "external")
        hardware = self.simulated and load_hardware(self.settings).model_dump_json()
        inputs = {
            "simulation": [given | {"run": sky, "solver": None}, hardware],
            "calibration": [*self.observation_files, keys("fit")],
            "maps": [data, self.solver.model_dump()],
            "noise": [
                data,
                files("maps"),
                keys("seed", "external", "instrument_skies", "pixel_window"),
            ],
            "checks": [data, files("maps", "noise"), external, keys("ell_min", "bin_width")],
            "training": [files("noise")[0], keys("seed", "training_skies", "epochs")],
            "cleaning": [files("maps", "noise", "training"), external, keys("seed")],
            "spectra": [
                files("noise", "cleaning"),
                external,
                keys("seed", "error_skies", "ell_min", "bin_width"),
            ],
            "report": [data, files("maps", "noise", "training", "cleaning", "spectra"), given],
        }
        skipped = {"simulation": not self.simulated, "calibration": not chosen.fit}
        outputs = {name: made for name, made in OUTPUTS.items() if not skipped.get(name)}
        alone = self.ranks.on_leader
        alone(lambda: ledger.claim(outputs))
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
            for path in [] if self.ranks.rank else files("spectra", "report"):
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
    def maker(self) -> qubicml.MapMaker:
        maker = qubicml.load_network(self.folder / "network.h5", dataset=self.dataset)
        maker.solver = self.solver
        # A network does not keep the repairs of one set of timelines, so they are found again.
        repaired = self.details["maps"].get("cuts") and not any(maker.dataset.repairs)
        return maker.that_made(maker.reconstruct()) if repaired else maker

    @property
    def acquisition(self) -> qubicml.Acquisition:
        return ObservationFile(self.observation_files[0]).acquisition(0, 1)

    @cached_property
    def source(self) -> cmbclean.FastSource:
        patch = cmbclean.load_patch(self.folder / "patch.safetensors")
        return cmbclean.FastSource(patch, seed=self.chosen.seed)

    def tables(self, name: str, first: int, count: int) -> NDArray:
        """Whole skies (table, IQU, pixel) from a file of the run."""
        bands = range(first, first + count)
        return np.array([qubicml.read_sky(self.folder / name, band=band) for band in bands])

    @cached_property
    def external(self) -> list[NDArray]:
        bands, nside = self.chosen.external, self.observed.sky.nside
        if self.simulated:
            return list(self.tables("truth.fits", self.observed.instrument.maps + 1, len(bands)))
        return [qubicml.read_sky(str(x.map), nside, x.unit, x.frequency_ghz) for x in bands]

    @property
    def halves(self) -> NDArray:
        """(2, map, IQU, pixel of the patch)."""
        count = self.observed.instrument.maps
        skies = self.tables("halves.fits", 0, 2 * count)[..., self.source.patch.pixels]
        return skies.reshape(2, count, 3, -1)

    def with_external(self, halves: NDArray) -> NDArray:
        return np.array([self.source.patch.joined(half, self.external) for half in halves])

    @property
    def true_cmb(self) -> NDArray:
        whole = self.tables("truth.fits", self.observed.instrument.maps, 1)[0]
        return whole[:, self.source.patch.pixels]

    def simulation(self, fingerprint: str) -> None:
        simulate(
            self.settings, self.observation_files[0], self.folder / "truth.fits", self.memory_gib
        )

    def calibration(self, fingerprint: str) -> None:
        dataset = qubicml.Dataset(self.observation_files, self.memory_gib)
        fit = qubicml.calibrate(dataset, self.chosen.fit)
        if not fit.converged:
            raise qubicml.ConvergenceError("the fit did not converge: try `qubicml calibrate`")
        self.ranks.on_leader(lambda: qubicml.write_fit(self.folder / "fit.json", fit, True))

    def maps(self, fingerprint: str) -> dict[str, Any]:
        if not self.dataset.noisy:
            raise InputError("the noise is zero, so there is nothing to weigh the bands by")
        maker, path = qubicml.MapMaker(self.dataset, solver=self.solver), self.folder / "maps.fits"
        maps = maker.reconstruct()
        self.ranks.on_leader(lambda: qubicml.write_maps(path, maps, overwrite=True))
        if maps.solution.failed:
            raise qubicml.ConvergenceError(f"{path} {explained_failure(maker.dataset, maps)}")
        qubicml.save_network(self.folder / "network.h5", maker, overwrite=True)
        summary = f"{maps.solution}; reduced χ² {maps.chi_squared.reduced:.4g}"
        return {"solution": summary, "history": maps.history, "cuts": str(maps.cuts)}

    def noise(self, fingerprint: str) -> None:
        chosen, folder, maker = self.chosen, self.folder, self.maker
        # A sky that was simulated at the maps' nside is made of pixels; any other is averaged.
        windowed = self.dataset.members[0].seed is None and not self.simulated
        windowed |= maker.acquisition.truth.sky_space.nside > maker.acquisition.sky_space.nside
        patch = qubicml.Patch.of(
            maker.acquisition,
            qubicml.read_maps(folder / "maps.fits"),
            chosen.external,
            windowed if chosen.pixel_window is None else chosen.pixel_window,
        )
        source = qubicml.InstrumentSource(maker, patch, seed=chosen.seed)
        halves = source.reconstruct_halves(maker.dataset.read)
        errors = self.fit and qubicml.MapErrors(self.fit, maker.dataset, maker)
        patch = source.measured_patch(chosen.instrument_skies, errors)
        if not self.ranks.rank:
            pairs = np.ndindex(halves.shape[:2])
            tables = {f"HALF{half}_BAND{band}": halves[half, band] for half, band in pairs}
            write_skies(folder / "halves.fits", tables, patch.nside, patch.pixels, overwrite=True)
            cmbclean.save_patch(folder / "patch.safetensors", patch, overwrite=True)

    def checks(self, fingerprint: str) -> dict[str, Any]:
        patch = self.source.patch
        analysis = qubicml.Analysis(patch, self.chosen.ell_min, self.chosen.bin_width)
        instrument = qubicml.InstrumentSource(self.maker, patch)
        found = check_maps(instrument, analysis, self.halves, self.with_external)
        if failures := self.ranks.from_leader(found.pop("failures")):
            raise qubicml.ConvergenceError(f"no r is given, since {'; and '.join(failures)}")
        return found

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

    def spectra(self, fingerprint: str) -> None:
        chosen, patch = self.chosen, self.source.patch
        analysis = cmbclean.Analysis(patch, chosen.ell_min, chosen.bin_width)
        analysis.calibrate(self.source, chosen.error_skies)
        powers = analysis.measure(self.with_external(self.halves))
        ratio, (ell, *columns) = analysis.tensor_ratio(powers), analysis.spectra(powers)
        rows = np.swapaxes(columns, 0, 1).tolist()
        result = {
            "r": ratio._asdict() | {"upper_limit_95": ratio.upper_limit()},
            "doubts": [
                *self.details["checks"]["doubts"],
                *self.details["cleaning"]["doubts"],
                *(self.fit.warnings if self.fit else []),
            ],
            "checks": {name: self.details["checks"][name] for name in ("null", "gains")},
            "r_baselines": {x: analysis.tensor_ratio(powers, x)._asdict() for x in BASELINES},
            "spectra": {"ell": ell.tolist()}
            | {
                name: dict(zip(cmbclean.PatchSpectra._fields[1:], row, strict=True))
                for name, row in zip(SPECTRA, rows, strict=True)
            },
        }
        write_text(self.folder / "result.json", json.dumps(result, indent=1))

    def report(self, fingerprint: str) -> None:
        from qubicml.pipeline.report import report

        write_text(self.folder / "report.html", report(self))
