"""A run's record of its stages, by which it resumes and redoes only what has changed."""

import hashlib
import json
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from qubicml.atomic import replacing, require_writable
from qubicml.errors import InputError, reading, require_version

FORMAT, VERSION = "qubicml run", 1
PACKAGES = ("qubicml", "numpy", "scipy", "torch", "numba", "ducc0", "healpy", "camb")


def digest(path: Path) -> str:
    with reading(path, "an input"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: Path, text: str, overwrite: bool = True) -> None:
    with replacing(path, overwrite) as temporary:
        temporary.write_text(text, "utf-8")


class Ledger:
    """`run.json` in `folder`. Files there that it does not know of need `overwrite`."""

    def __init__(
        self, folder: Path, settings: Any, overwrite: bool, announce: Callable[[str, str], None]
    ) -> None:
        self.folder, self.path, self.overwrite = folder, folder / "run.json", overwrite
        self.announce, self.stages = announce, dict[str, Any]()
        if self.path.exists():
            with reading(self.path, "the record of a run"):
                stored = json.loads(self.path.read_text("utf-8"))
                if stored["format"] != FORMAT:
                    raise InputError("is not the record of a run")
                require_version(stored["format_version"], VERSION)
                self.stages = stored["stages"]
        versions = {name: version(name) for name in PACKAGES}
        self.about = {
            "format": FORMAT,
            "format_version": VERSION,
            "settings": settings,
            "versions": versions | {"python": platform.python_version()},
        }

    def _save(self) -> None:
        write_text(self.path, json.dumps(self.about | {"stages": self.stages}, indent=1))

    def claim(self, outputs: Mapping[str, list[str]], inputs: Sequence[Path]) -> None:
        """Refuse now to replace a file of each stage's that no earlier run wrote.

        What an earlier run wrote and this one will not is removed, unless it was changed since or
        is among the `inputs`.
        """
        for name, files in outputs.items():
            for file in set(files) - set(self.stages.get(name, {}).get("outputs", ())):
                require_writable(self.folder / file, self.overwrite)
        kept = {path.resolve() for path in inputs}
        for name, stage in list(self.stages.items()):
            stale = [file for file in stage["outputs"] if file not in outputs.get(name, ())]
            for file, found in self._written(stale).items():
                path = (self.folder / file).resolve()
                ours = path.parent == self.folder.resolve() and path not in kept
                if ours and found and found == stage["outputs"][file]:
                    path.unlink()
            if name not in outputs:
                del self.stages[name]

    def _written(self, outputs: list[str]) -> dict[str, Any]:
        paths = {file: self.folder / file for file in outputs}
        return {file: path.is_file() and digest(path) for file, path in paths.items()}

    def begin(self, name: str, inputs: Any, outputs: list[str]) -> str | None:
        """The hash of a stage's `inputs`; or None if it last had these, and its files are as it
        wrote them. `inputs` are JSON, in which a path stands for its contents.
        """
        text = json.dumps([self.about["versions"]["qubicml"], inputs], default=digest)
        fingerprint, known = hashlib.sha256(text.encode()).hexdigest(), self.stages.get(name, {})
        if known.get("inputs") == fingerprint and known["outputs"] == self._written(outputs):
            self.announce(name, "is up to date")
            return None
        self.stages[name] = {"outputs": dict.fromkeys(outputs)}
        self._save()
        self.announce(name, "")
        self._started = time.monotonic()
        return fingerprint

    def end(self, name: str, fingerprint: str, details: Any) -> None:
        seconds = round(time.monotonic() - self._started, 1)
        outputs = self._written(list(self.stages[name]["outputs"]))
        self.stages[name] = dict(
            inputs=fingerprint, outputs=outputs, seconds=seconds, details=details
        )
        self._save()
        self.announce(name, f"took {seconds:.0f} s")
