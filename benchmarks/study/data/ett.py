"""ETTh1, by Zhou et al.: hourly readings of an electricity transformer, in a CSV file."""

import numpy as np

from ..files import DataError

COLUMNS = ("HUFL", "HULL", "MUFL", "MULL", "LUFL", "LULL", "OT")
_FIX = "Give --etth1 the file ETT-small/ETTh1.csv of https://github.com/zhouhaoyi/ETDataset."


def read(path, hours):
    """The first `hours` rows of readings, of shape (hours, 7). Each row starts with its date."""
    if path is None:
        raise DataError(f"The forecasting tasks have no data. {_FIX}")
    columns = range(1, 1 + len(COLUMNS))
    try:
        readings = np.loadtxt(path, np.float32, delimiter=",", skiprows=1, usecols=columns, ndmin=2)
    except (OSError, ValueError) as error:
        raise DataError(f"{path} cannot be read: {error} {_FIX}") from None
    if len(readings) < hours or not np.isfinite(readings).all():
        raise DataError(f"{path} must hold {hours} rows of finite readings. {_FIX}")
    return readings[:hours]
