"""ETTh1, by Zhou et al.: hourly readings of an electricity transformer, in a CSV file."""

import math
import re

import numpy as np

from ..files import DataError

COLUMNS = ("HUFL", "HULL", "MUFL", "MULL", "LUFL", "LULL", "OT")
_FIX = "Give --etth1 the file ETT-small/ETTh1.csv of https://github.com/zhouhaoyi/ETDataset."


def read(path, hours):
    """The first `hours` rows of readings, of shape (hours, 7)."""
    if path is None:
        raise DataError(f"The forecasting task has no data. {_FIX}")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise DataError(f"{path} cannot be read: {error}. {_FIX}") from None
    table = [[cell.strip(' "') for cell in re.split("[,;\t]", line.upper())] for line in lines]
    header, rows = table[0] if table else [], []
    if missing := [name for name in COLUMNS if name not in header]:
        raise DataError(f"{path} has no column {missing[0]} in its first line. {_FIX}")
    for number, cells in enumerate(table[1:], 2):
        if not any(cells):
            continue
        try:
            row = dict(zip(header, cells, strict=True))
            rows.append([float(row[name]) for name in COLUMNS])
            usable = all(map(math.isfinite, rows[-1]))
        except ValueError:
            usable = False
        if not usable:
            raise DataError(
                f"Line {number} of {path} must hold a date and {len(COLUMNS)} numbers, got "
                f"{lines[number - 1]!r}. {_FIX}"
            )
        if len(rows) == hours:
            return np.array(rows, np.float32)
    raise DataError(f"{path} has {len(rows)} rows of readings, but {hours} are needed. {_FIX}")
