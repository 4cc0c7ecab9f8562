"""FITS binary tables that are read a stretch of rows at a time, and may have been cut short."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from astropy.io.fits import Header
from numpy.typing import NDArray

from qubicml.errors import InputError

BLOCK_BYTES = 2880  # of the format
READ_BYTES = 2**22
# What each TFORM holds. Bits, text and descriptors are only stepped over.
TYPES = {"L": "u1", "B": "u1", "I": ">i2", "J": ">i4", "K": ">i8", "E": ">f4", "D": ">f8"}
OTHER_BITS = {"X": 1, "A": 8, "C": 64, "M": 128, "P": 64, "Q": 128}


class Table:
    """`rows` are those that the file holds whole, of the `stated_rows` in its header."""

    def __init__(self, path: Path, header: Header, offset: int) -> None:
        self.path, self.header, self.offset = path, header, offset
        width, self.stated_rows = header["NAXIS1"], header["NAXIS2"]
        self.rows = min(self.stated_rows, (path.stat().st_size - offset) // max(width, 1))
        self._numbers: dict[str, int] = {}
        fields = []
        for number in range(1, header["TFIELDS"] + 1):
            count, code = re.findall(r"(\d*)([A-Z])", header[f"TFORM{number}"])[0]
            count = int(count or 1)
            if code in TYPES and count:
                self._numbers[header.get(f"TTYPE{number}", str(number))] = number
            size = -(-count * OTHER_BITS.get(code, 0) // 8)
            kind = (TYPES[code], (count,)) if code in TYPES else ("u1", (size,))
            fields.append((str(number), *kind))
        self._dtype = np.dtype(fields)
        if self._dtype.itemsize != width:
            raise InputError(f"its columns take {self._dtype.itemsize} bytes, not {width}")

    @property
    def names(self) -> list[str]:
        """Of the columns of numbers."""
        return list(self._numbers)

    def __contains__(self, name: str) -> bool:
        return name in self._numbers

    def read(
        self, names: Sequence[str], start: int = 0, stop: int | None = None, dtype: type = float
    ) -> NDArray:
        """As (column, row), with TSCAL and TZERO applied. A column of arrays gives their first."""
        stop = self.rows if stop is None else stop
        values: NDArray = np.empty((len(names), stop - start), dtype)
        columns = [self._column(name) for name in names]
        width = self._dtype.itemsize
        for first in range(start, stop, step := max(READ_BYTES // width, 1)):
            count = min(step, stop - first)
            rows = np.fromfile(self.path, self._dtype, count, offset=self.offset + first * width)
            for out, (field, scale, zero) in zip(values, columns, strict=True):
                stored = rows[field][:, 0]
                if zero == 2**63:  # unsigned, which float64 could not add to
                    stored = stored.view(">u8") ^ np.uint64(zero)
                elif scale is None:
                    stored = stored == ord("T")
                elif (scale, zero) != (1, 0):
                    stored = stored * float(scale) + zero
                out[first - start :][:count] = stored
        return values

    def _column(self, name: str) -> tuple[str, float | None, float]:
        """Its field, its scale (None for true and false) and its zero."""
        if name not in self:
            raise InputError(f"it has no column {name!r}")
        number, header = self._numbers[name], self.header
        scale = None if "L" in header[f"TFORM{number}"] else header.get(f"TSCAL{number}", 1)
        return str(number), scale, header.get(f"TZERO{number}", 0)


def tables_in(path: Path) -> Iterator[Table]:
    with path.open("rb") as file:
        if Header.fromfile(file).get("TELESCOP") == "QUBIC":
            raise InputError("it has qubicpack's format of 2017 and 2018, which holds no scan")
        while file.tell() < path.stat().st_size:
            header = Header.fromfile(file)
            yield Table(path, header, file.tell())
            size = header["NAXIS1"] * header["NAXIS2"] + header.get("PCOUNT", 0)
            file.seek(size + -size % BLOCK_BYTES, 1)
