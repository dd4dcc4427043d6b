import collections

import numpy as np
import pytest

from optax_sam import plot

Record = collections.namedtuple("Record", "gap target change")
# Three records of three fields, so that a stack and a list have one shape.
RECORDS = [Record(0.0, 0.0, 0.0), Record(0.1, 0.2, 0.3), Record(0.4, 0.5, 0.6)]


@pytest.mark.parametrize("history", [RECORDS, Record(*np.transpose(RECORDS))])
def test_draws_each_field_and_shades_the_steps_without_an_ascent(history):
    ax = plot.steering(history, [0.0, 0.7, 0.8], steps=[10, 20, 30])
    np.testing.assert_equal([line.get_ydata() for line in ax.lines], np.transpose(RECORDS))
    assert ax.figure.axes[1].lines[0].get_xydata().tolist() == [[10, 0], [20, 0.7], [30, 0.8]]
    (shade,) = ax.collections[0].get_paths()
    assert [shade.contains_point((step, 0.5)) for step in (12, 18, 28)] == [True, False, False]


@pytest.mark.parametrize(("history", "rho"), [(RECORDS, [0.1]), ([], []), (RECORDS[0], 0.1)])
def test_records_that_do_not_match_are_an_error(history, rho):
    with pytest.raises(ValueError, match="a record for each moment"):
        plot.steering(history, rho)
