"""Write reference.md from the docstrings of the public names: python docs/make_reference.py"""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import cmbclean
import qubicml

OPENING = """# Reference

This page lists every public name. `python docs/make_reference.py` writes it from the source.
Unless an entry says otherwise, skies are in µK_CMB, as Galactic HEALPix maps in RING order with the
shape (map, Stokes parameter, pixel), and timelines are in W with the shape (focal plane, detector,
sample). The [glossary](glossary.md) ties these names to the field's.
"""
#: Each section's title, and how the modules that it covers begin. The first that matches holds.
SECTIONS = {
    "The instrument and the sky": ("qubicml.instrument", "qubicml.sky", "qubicml.settings"),
    "Observations": ("qubicml.data", "qubicml.raw"),
    "Maps": ("qubicml.mapmaking", "qubicml.diagnosis"),
    "Calibration": ("qubicml.fitting", "inverses.fitting"),
    "Components, spectra and r": ("qubicml.components", "qubicml.spectra", "qubicml.pipeline"),
    "Files and other programs": ("qubicml.files", "qubicml.interop"),
    "Operators": ("operators",),
    "Solvers": ("inverses.solvers",),
    "Inverses": ("inverses",),
    "The cleaner": ("cmbclean",),
    "Plots and the rest": ("",),
}
VALUES = {
    "UNSEEN": "HEALPix's mark of a pixel with no value, −1.6375e30.",
    "PLANCK": "Planck's polarised bands, as an `ExternalBand` for each frequency in GHz.",
}


def public_names() -> Iterator[tuple[ModuleType, str]]:
    yield from ((qubicml, name) for name in qubicml.__all__)
    yield from ((cmbclean, name) for name in cmbclean.__all__ if not _borrowed(name))


def _borrowed(name: str) -> bool:
    return getattr(qubicml, name, None) is getattr(cmbclean, name)


def description(name: str, value: Any) -> str:
    """Its own docstring. One that a dataclass or a named tuple has made up does not count."""
    if name in VALUES:
        return VALUES[name]
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    return "" if not text or text.startswith(f"{name}(") else inspect.cleandoc(text)


class _Shown(str):
    __repr__ = str.__str__


def _call(name: str, value: Any) -> str:
    """How it is called, without the types."""
    if inspect.isclass(value) and issubclass(value, BaseException | str):
        return name
    parameters = []
    for one in inspect.signature(value).parameters.values():
        plain = one.default is one.empty or isinstance(one.default, int | float | str | None)
        default = one.default if plain else _Shown("…")
        parameters += [one.replace(annotation=one.empty, default=default)] * (one.name != "self")
    return f"{name}{inspect.Signature(parameters)}"


def _as_markdown(text: str) -> str:
    """The indented items under "Args:" and the like become a list."""
    lines = []
    for line in text.replace("*", r"\*").splitlines():
        if line.startswith("    ") and not line.startswith("     ") and ": " in line:
            names, _, meaning = line.strip().partition(": ")
            line = f"- `{names}`: {meaning}"
        lines.append(line + "\n" * (line in ("Args:", "Attributes:")))
    return "\n".join(lines)


def _members(value: type) -> Iterator[str]:
    for name, member in vars(value).items():
        held = isinstance(member, property | cached_property)
        if name.startswith("_") or not (held or inspect.isroutine(member)) or not member.__doc__:
            continue
        summary = " ".join(inspect.cleandoc(member.__doc__).split("\n\n")[0].split())
        yield f"- `.{name if held else _call(name, getattr(value, name))}`: {summary}"


def entry(package: ModuleType, name: str) -> str:
    value = getattr(package, name)
    parts = [f"### {package.__name__}.{name}"]
    parts += [f"`{_call(name, value)}`"] if callable(value) else []
    parts.append(_as_markdown(description(name, value)))
    parts += ["\n".join(_members(value))] if inspect.isclass(value) else []
    return "\n\n".join(filter(None, parts)) + "\n"


def page() -> str:
    entries = defaultdict(list)
    for package, name in public_names():
        module = getattr(getattr(package, name), "__module__", "")
        title = next(title for title, starts in SECTIONS.items() if module.startswith(starts))
        entries[title].append(entry(package, name))
    sections = (f"## {title}\n\n" + "\n".join(entries[title]) for title in SECTIONS)
    borrowed = ", ".join(f"`{name}`" for name in cmbclean.__all__ if _borrowed(name))
    return "\n".join([OPENING, *sections, f"`cmbclean` also offers `qubicml`'s {borrowed}.\n"])


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page())
