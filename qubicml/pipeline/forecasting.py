"""A forecast's file, which grows by a batch of realisations at a time and so can be resumed."""

import json
from collections.abc import Callable, Sequence
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from qubicml.atomic import require_writable
from qubicml.errors import InputError
from qubicml.mapmaking.map_maker import BATCH
from qubicml.pipeline.ledger import write_text
from qubicml.ranks import world
from qubicml.settings import Settings
from qubicml.spectra.forecast import Forecast

FORMAT, VERSION = "qubicml forecast", 1


def forecast(
    settings: Settings,
    path: str | PathLike,
    components: str | Sequence[str] = "cmb,dust",
    realisations: int = 0,
    overwrite: bool = False,
    announce: Callable[[int], None] = lambda done: None,
) -> dict[str, Any]:
    """Write a `Forecast` as JSON, and return what the file holds. Under MPI, call it on all ranks.

    With `realisations`, those in an earlier file of the same forecast are kept. `announce` is told
    how many are done after each batch.
    """
    path, ranks = Path(path), world()
    about = {
        "format": FORMAT,
        "format_version": VERSION,
        "version": version("qubicml"),
        "components": components if isinstance(components, str) else ",".join(components),
        "settings": settings.model_dump(mode="json", exclude_unset=True),
    }
    done = ranks.on_leader(lambda: _earlier(path, about, realisations, overwrite))
    made = Forecast(settings, components)
    result = about | {
        "r": made.r.summary(),
        "bound": made.bound,
        "parameters": made.fit.summary(),
        "ell": made.estimator.edges[[1, -2]].tolist(),
    }
    while True:
        if done:
            result["realisations"] = _summary(done, made.truth["r"])
        ranks.on_leader(lambda: write_text(path, json.dumps(result, indent=1)))
        announce(len(done))
        numbers = range(len(done), min(len(done) + BATCH * ranks.size, realisations))
        if not numbers:
            return result
        batches = [numbers[first : first + BATCH] for first in range(0, len(numbers), BATCH)]
        done += [list(r) for batch in ranks.map(made.realisations, batches) for r in batch]


def _earlier(path: Path, about: dict[str, Any], wanted: int, overwrite: bool) -> list:
    """The value and σ of each realisation that can be kept."""
    if wanted and path.is_file() and not overwrite:
        try:
            stored = json.loads(path.read_text("utf-8"))
            if all(stored[key] == value for key, value in about.items()):
                return stored.get("realisations", {}).get("each", [])
        except (ValueError, KeyError, TypeError):
            pass
        raise InputError(f"{path} is not this forecast: replace it with --overwrite")
    require_writable(path, overwrite)
    return []


def _summary(done: list, truth: float) -> dict[str, Any]:
    value, sigma = np.transpose(done)
    return {
        "count": len(done),
        "bias": float(value.mean() - truth),
        "scatter": float(value.std(ddof=len(done) > 1)),
        "sigma": float(sigma.mean()),
        "within_68": float(np.mean(np.abs(value - truth) < sigma)),
        "each": done,
    }
