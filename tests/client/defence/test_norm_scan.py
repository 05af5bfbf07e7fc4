from dataclasses import replace

import numpy as np
import pytest

from fedwarden.client.defence.default import norm_scan
from support.scripted import LAYERS, Scripted

MEMORISED = [0.4] * 14 + [0.2, 0.14, 0.06, 0.06, 0.02, 0.02]


@pytest.mark.parametrize(
    ("sizes", "verdict"),
    [
        ([9], "clean"),
        ([1, 1, 1, 1.9], "clean"),
        ([1, 1, 1, 2.1], "alarm"),
        ([1, 2.6], "clean"),
        ([1, 1.02, 1, 1.01, 1, 1.5], "alarm"),
        ([1, 1.2, 1, 0.9, 1, 1.5], "clean"),
        ([0, 0, 0], "clean"),
        ([1, 1, np.nan], "alarm"),
        ([*MEMORISED, 0.2], "clean"),
        ([*MEMORISED, 0.7], "alarm"),
    ],
)
def test_a_change_is_judged_against_those_before_it(sizes, verdict):
    norms = np.repeat(np.array(sizes, float)[:, None], LAYERS, axis=1)
    model = replace(Scripted("a").starting_model(reseed=False), change_norms=norms)
    assert norm_scan.scan(model, 2).verdict == verdict
