"""What the fused sampler promises beyond its checks in `loramux doctor`. On a GPU, at a real vocabulary's width."""

import pytest
import torch
from torch.nn import functional

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, ON_GPU
from loramux.app.doctor.checks.sampling import compare_draws, settings_for, tied_logits
from loramux.kernels.sampling import fused, reference
from loramux.kernels.sampling.operands import RowSettings

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about inf and NaN
ROWS, WIDTH = (200, 151_936) if ON_GPU else (3, 4208)


def draw(logits, rows):
    """Each row's token and logprob, and the scores of those that want them."""
    x, last_tokens = logits.to(torch.float32, copy=True), torch.zeros(ROWS, dtype=torch.int64, device=DEVICE)
    return fused.sample(x, logits, rows, last_tokens).outcomes[:, :2].cpu(), x


def test_top_p_draws_the_same_token_by_rejection_as_within_its_limit():
    torch.manual_seed(0)
    logits, odds = 2 * torch.randn(ROWS, WIDTH, device=DEVICE), torch.linspace(0.02, 0.98, ROWS)
    tried, _ = draw(logits, settings_for([{"top_p": p} for p in odds.tolist()], DEVICE))
    limited, scores = draw(logits, settings_for([{"top_p": p, "wants_scores": 1} for p in odds.tolist()], DEVICE))
    assert tried.equal(limited)
    probabilities = logits.double().softmax(1) * scores.isfinite()
    kept, least = probabilities.sum(1).cpu(), probabilities.masked_fill(probabilities == 0, 1).amin(1).cpu()
    assert (kept > odds - 1e-6).all() and (kept - 2 * least < odds + 1e-6).all()  # two may be tied


def test_a_row_gets_the_same_bits_among_any_rows_and_spare_columns():
    kinds = [{"top_p": 0.6}, {"top_k": 30, "top_p": 0.9, "wants_scores": 1}, {"temperature": 0.5}]
    logits = (tied_logits(ROWS, WIDTH) * 1.1).to(DEVICE)
    rows = settings_for([kinds[row % 3] for row in range(ROWS)], DEVICE)
    outcomes, scores = draw(logits, rows)
    for count in (1, 3, 17, 64) if ON_GPU else (2,):
        wider = functional.pad(logits[-count:], (0, 4096), value=-torch.inf)
        own, own_scores = draw(wider, RowSettings(rows.host[-count:], rows.device[-count:]))
        assert own.equal(outcomes[-count:]) and own_scores[:, :WIDTH].equal(scores[-count:])


def test_top_k_keeps_all_ties_and_finds_tokens_that_share_a_group():
    logits = torch.zeros(3, WIDTH, dtype=DTYPE)
    logits[1, 64:96], logits[2, 5:] = torch.arange(32) / 4, -torch.inf
    logits = logits.to(DEVICE)
    compare_draws(logits.float(), logits, settings_for([{"top_k": 20, "wants_scores": 1}] * 3, DEVICE))


@pytest.mark.parametrize("kernels", [fused, reference])
def test_logprobs_are_as_near_as_float32_can_be(kernels):
    torch.manual_seed(0)
    logits = (3 * torch.randn(ROWS, WIDTH + 3, device=DEVICE)).to(DTYPE)
    peaks, log_totals = kernels.normalizers(logits).split(1, 1)
    torch.testing.assert_close(logits - peaks - log_totals, logits.double().log_softmax(1).float(), rtol=0, atol=4e-6)
