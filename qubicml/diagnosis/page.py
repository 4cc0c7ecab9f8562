"""An inspection: one HTML page that shows observations before and after their cleaning."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from qubicml.atomic import replacing
from qubicml.data.dataset import Dataset
from qubicml.data.repairs import Cause
from qubicml.diagnosis import figures
from qubicml.diagnosis.overview import Overview
from qubicml.diagnosis.search import explained_failure
from qubicml.errors import InputError
from qubicml.mapmaking.cuts import Cuts
from qubicml.mapmaking.map_maker import MapMaker, Sources
from qubicml.mapmaking.maps import Maps
from qubicml.mapmaking.view import View
from qubicml.pages import embedded, render

# So many observations are drawn, those that fit worst first; and so many of each one's cuts listed.
MOST_DRAWN, MOST_LISTED = 8, 40
MOST_TIMELINES = 6


@dataclass(frozen=True, eq=False)
class Inspection:
    """`maps` is None if none can be made. `problem` then says why, as it does for a failed map."""

    overviews: list[Overview]
    maps: Maps | None
    problem: str

    @property
    def cuts(self) -> Cuts:
        return self.maps.cuts if self.maps else Cuts()

    def html(self) -> str:
        files = [self._about(number) for number in range(len(self.overviews))]
        for file in sorted(files, key=lambda x: -(x["chi_squared"] or 0))[:MOST_DRAWN]:
            file["images"] = self._images(file["number"])
        sky = embedded(figures.sky(self.overviews, self.maps))
        return render("qubicml.diagnosis", "page.html", inspection=self, files=files, sky=sky)

    def _cuts_of(self, number: int) -> NDArray:
        """Longest first."""
        table = self.cuts.table
        table = table[table["file"] == number]
        return table[np.argsort(table["start"] - table["stop"], kind="stable")]

    def _about(self, number: int) -> dict[str, Any]:
        overview, cuts = self.overviews[number], self._cuts_of(number)
        total, name = np.prod(overview.member.tod_shape), overview.member.name
        rows = [(*row[1:5], Cause(row[5]).name.lower()) for row in cuts[:MOST_LISTED].tolist()]
        return {
            "number": number,
            "name": name,
            "overview": overview,
            "flagged": 1 - overview.usable.sum() / total,
            "cut": (overview.usable - overview.kept).sum() / total,
            "chi_squared": self.maps and self.maps.chi_squared.by_file[name],
            "cuts": rows,
            "unlisted": len(cuts) - len(rows),
            "images": {},
        }

    def _images(self, number: int) -> dict[str, str]:
        overview = self.overviews[number]
        chi_squared = self.maps.chi_squared.by_detector[overview.member.name] if self.maps else None
        drawn = {
            "angles": figures.angles(overview),
            "timelines": figures.timelines(overview, self._shown(number, chi_squared)),
            "spectra": figures.noise_spectra(overview),
            "detectors": figures.focal_plane(overview, chi_squared),
        }
        return {name: embedded(figure) for name, figure in drawn.items()}

    def _shown(self, number: int, chi_squared: NDArray | None) -> dict[tuple[int, int], str]:
        """A typical detector, the one that fits worst, and one for each cause of a cut."""
        overview = self.overviews[number]
        shape, levels = overview.kept.shape, overview.white_level.ravel()
        typical = np.argsort(levels)[np.count_nonzero(np.isfinite(levels)) // 2]
        reasons: dict[Any, str] = {divmod(int(typical), shape[1]): "typical"}
        for cut in self._cuts_of(number)[np.unique(self._cuts_of(number)["cause"], True)[1]]:
            reasons[int(cut["plane"]), int(cut["detector"])] = Cause(cut["cause"]).name.lower()
        if chi_squared is not None:
            reasons.setdefault(
                divmod(int(np.nan_to_num(chi_squared).argmax()), shape[1]), "worst χ²"
            )
        return {
            (plane, detector): f"detector {detector}{f' of plane {plane}' * (shape[0] > 1)}, {why}"
            for (plane, detector), why in list(reasons.items())[:MOST_TIMELINES]
        }


@torch.no_grad()
def inspect(sources: Sources) -> Inspection:
    """Clean and map the observations as `reconstruct` would, and keep what shows how that went."""
    view = View(Dataset.of(sources))
    dataset, maps, signal = view.dataset, None, None
    if dataset.ranks.size > 1:
        raise InputError("inspect runs on one rank: start it without MPI")
    dataset.chunks  # noqa: B018  (timelines that cannot be read leave nothing to show)
    try:
        maker = MapMaker(dataset, prior=view.prior)
        maps = maker.reconstruct()
    except InputError as error:
        problem = f"No map can be made, so nothing is cleaned: {error}"
    else:
        maker = maker.that_made(maps)
        dataset, signal = maker.dataset, maker.equations.observed(maps.solution.sky)
        problem = f"The map {explained_failure(dataset, maps)}" if maps.solution.failed else ""
    overviews = [Overview(member) for member in dataset.members]
    for number, chunk in enumerate(dataset.chunks):
        mapped = signal is not None and chunk.whole_mask.any()
        seen = (signal(number) if callable(signal) else signal) if mapped else None
        overviews[chunk.member].add(
            chunk, 0 if seen is None else seen.numpy().reshape(chunk.tod_shape)
        )
    return Inspection(overviews, maps, problem)


def write_inspection(path: str | PathLike, inspection: Inspection, overwrite: bool = False) -> None:
    """As one HTML page that holds its own figures."""
    with replacing(path, overwrite) as temporary:
        temporary.write_text(inspection.html(), "utf-8")
