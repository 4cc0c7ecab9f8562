"""FITS binary tables that are read a stretch of rows at a time, and may have been cut short."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from astropy.io.fits import Header
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from qubicml.errors import InputError

BLOCK_BYTES = 2880  # of the format
READ_BYTES = 2**21
LOGICAL = 0, 0  # in place of a scale, for a column of true and false
# What each TFORM holds. Bits, text and descriptors are only stepped over.
TYPES = {"L": "u1", "B": "u1", "I": ">i2", "J": ">i4", "K": ">i8", "E": ">f4", "D": ">f8"}
OTHER_BITS = {"X": 1, "A": 8, "C": 64, "M": 128, "P": 64, "Q": 128}


class Table:
    """`rows` are those that the file holds whole, of the `stated_rows` in its header."""

    def __init__(self, path: Path, header: Header, offset: int) -> None:
        self.path, self.header, self.offset = path, header, offset
        width, self.stated_rows = header["NAXIS1"], header["NAXIS2"]
        self.rows = min(self.stated_rows, (path.stat().st_size - offset) // max(width, 1))
        # For each column of numbers: its type and place in a row, and its TSCAL and TZERO.
        fields, self._scales, place = dict[str, tuple](), dict[str, tuple](), 0
        cards = dict(header.items())
        for number in range(1, cards["TFIELDS"] + 1):
            count, code = re.findall(r"(\d*)([A-Z])", cards[f"TFORM{number}"])[0]
            count, name = int(count or 1), cards.get(f"TTYPE{number}") or str(number)
            if code in TYPES and count:
                fields[name] = TYPES[code], place
                scale = cards.get(f"TSCAL{number}", 1), cards.get(f"TZERO{number}", 0)
                self._scales[name] = LOGICAL if code == "L" else scale
            bits = 8 * np.dtype(TYPES[code]).itemsize if code in TYPES else OTHER_BITS[code]
            place += -(-count * bits // 8)
        if place != width:
            raise InputError(f"its columns take {place} bytes, not {width}")
        formats, offsets = zip(*fields.values(), strict=True)
        self._dtype = np.dtype(
            {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": width}
        )

    @property
    def names(self) -> list[str]:
        """Of the columns of numbers."""
        return list(self._scales)

    def __contains__(self, name: str) -> bool:
        return name in self._scales

    def read(
        self, names: Sequence[str], start: int = 0, stop: int | None = None, dtype: type = float
    ) -> NDArray:
        """As (column, row), with TSCAL and TZERO applied. A column of arrays gives their first."""
        if absent := [name for name in names if name not in self]:
            raise InputError(f"it has no column {absent[0]!r}")
        stop, width = self.rows if stop is None else stop, self._dtype.itemsize
        values: NDArray = np.empty((len(names), stop - start), dtype)
        scaled = [(n, name) for n, name in enumerate(names) if self._scales[name] != (1, 0)]
        if not names:
            return values
        chosen = self._dtype[list(names)]
        for first in range(start, stop, step := max(READ_BYTES // width, 1)):
            count = min(step, stop - first)
            rows = np.fromfile(self.path, chosen, count, offset=self.offset + first * width)
            block = values[:, first - start :][:, :count]
            block[...] = structured_to_unstructured(rows).T
            for number, name in scaled:
                block[number] = _scaled(rows[name], *self._scales[name])
        return values


def _scaled(stored: NDArray, scale: float, zero: float) -> NDArray:
    if (scale, zero) == LOGICAL:
        return stored == ord("T")
    if zero == 2**63:  # unsigned, which float64 could not add to
        return stored.view(">u8") ^ np.uint64(zero)
    return stored * float(scale) + zero


def tables_in(path: Path) -> Iterator[Table]:
    with path.open("rb") as file:
        if Header.fromfile(file).get("TELESCOP") == "QUBIC":
            raise InputError("it has qubicpack's format of 2017 and 2018, which holds no scan")
        while file.tell() < path.stat().st_size:
            header = Header.fromfile(file)
            yield Table(path, header, file.tell())
            size = header["NAXIS1"] * header["NAXIS2"] + header.get("PCOUNT", 0)
            file.seek(size + -size % BLOCK_BYTES, 1)
