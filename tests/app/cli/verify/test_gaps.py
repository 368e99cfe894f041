"""What a comparison concludes from numbers whose errors are known."""

import numpy as np
import pytest

from loramux.app.cli.verify.gaps import Measurement
from loramux.app.cli.verify.trials import Trial

COUNT = 2000


def passes(effect, scale):
    """Rounding moves a logprob by about 1, and a tenth of the adapter by about `effect`."""
    exact, step, *noises = np.random.default_rng(0).normal(size=(4, COUNT))
    served = exact + noises[0] + 10 * (scale - 1) * effect * step
    measured = Measurement(served, exact, exact + noises[1], exact + effect * step)
    (gap,) = measured.gaps([Trial([0], list(served))], are_scores=True)
    return gap.holds and gap.is_sensitive


@pytest.mark.parametrize("effect", [0, 0.5, 1, 1.5, 2, 4])
def test_a_scale_that_is_a_tenth_off_either_way_never_passes(effect):
    assert [passes(effect, scale) for scale in (0.9, 1, 1.1)] == [False, effect >= 2, False]
