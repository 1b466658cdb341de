"""The statistics that are taken of every array, in their order."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

NORM, MIN, MAX, MEAN, STD, NONFINITE = range(6)
STATISTICS = 6
#: The column after the statistics, where one is asked for.
FINGERPRINT = STATISTICS
#: Further columns that `measure` can give: the largest magnitude, 0 for None and 1 for anything else, and null.
MAX_ABS, PRESENT, SPARE = range(FINGERPRINT + 1, FINGERPRINT + 4)


#: The columns of `schema.columns.SPREAD`.
SPREAD = bytes([MIN, MAX, MEAN, STD, NONFINITE])
