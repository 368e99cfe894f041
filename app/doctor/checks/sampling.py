"""The sampler's kernels: the same tokens as the reference draws, from the same sets, with the same logprobs."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, ON_GPU, Checks, expect
from loramux.kernels.sampling import fused, reference
from loramux.kernels.sampling.operands import ALIGNMENT, ROW, Adjustments, RowSettings

DRAWS: list[dict[str, float]] = [
    {"key": 0},
    {"temperature": 0.7, "is_draft": 1},
    {"top_p": 0.9, "temperature": 0.7},
    {"top_p": 0.1, "log_min_p": -9},
    {"top_k": 20, "top_p": 0.8},
    {"top_k": 200, "temperature": 2},
    {"log_min_p": -2},
]
ADJUSTED: list[dict[str, float]] = [
    {"key": 0, "mask": 1, "is_biased": 1},
    {"is_penalized": 1, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": -0.25, "top_p": 0.5},
    {"top_p": 0.7, "mask": 0},
    {"top_k": 7, "top_p": 0.95, "log_min_p": -3},
]


def settings_for(rows: list[dict[str, float]], device: torch.device, seed: int = 0) -> RowSettings:
    """Request slots are in reverse, so that they cannot be mistaken for rows."""
    host = np.zeros(len(rows), ROW)
    host["key"] = np.random.default_rng(seed).integers(-(2**63), 2**63, len(rows)) | 1
    host["slot"] = np.arange(len(rows))[::-1]
    for own, given in zip(host, rows, strict=True):
        defaults = {"mask": -1, "temperature": 1, "top_p": 1, "log_min_p": -math.inf, "wants_logprob": 1}
        for name, value in (defaults | given).items():
            own[name] = value
    return RowSettings(host, torch.from_numpy(host.view(np.int64).reshape(len(rows), -1)).to(device))


def tied_logits(rows: int, width: int) -> Tensor:
    """In steps of a quarter, so that every limit falls among ties, and no rounding moves it."""
    torch.manual_seed(width)
    logits = torch.randn(rows, width).mul(8).round().div(4).to(DTYPE)
    logits[::3, : width // 2] = -torch.inf
    return logits


def compare_draws(x: Tensor, logits: Tensor, rows: RowSettings) -> None:
    """x and logits are on the device, as `fused.sample` takes them."""
    on_host, expected_x = rows._replace(device=rows.device.cpu()), x.cpu().clone()
    last, expected_last = torch.full((2, len(x)), -1).unbind()
    expected = reference.sample(expected_x, logits.cpu(), on_host, expected_last)
    last = last.to(DEVICE)
    tokens, outcomes = (each.cpu() for each in fused.sample(x, logits, rows, last))
    expect(outcomes[:, 0].equal(expected.outcomes[:, 0]), "Other tokens were drawn than the reference's.")
    sound = outcomes[:, 0] >= 0
    expect(tokens[sound].equal(expected.tokens[sound]), "The device has other tokens than the host.")
    expect(((tokens >= 0) & (tokens < x.shape[1])).all(), "A broken row's token cannot be embedded.")
    expect(last.cpu().flip(0)[sound].equal(expected_last.flip(0)[sound]), "A request slot has the wrong last token.")
    torch.testing.assert_close(outcomes[sound, 1], expected.outcomes[sound, 1], rtol=0, atol=1e-5, equal_nan=True)
    torch.testing.assert_close(x.cpu()[sound], expected_x[sound], rtol=1e-6, atol=0)
    found = fused.normalizers(logits).cpu()
    scored = logits.cpu().gather(1, tokens[:, None])[:, 0] - found[:, 0] - found[:, 1]
    expect(scored.nan_to_num().equal(outcomes[:, 1].nan_to_num()), "A prompt's token would get another logprob.")


def check_draws(width: int) -> None:
    rows = [each | {"top_k": min(each.get("top_k", 0), width - 1)} for each in DRAWS] * (8 if ON_GPU else 1)
    logits = tied_logits(len(rows), width).to(DEVICE)
    compare_draws(logits, logits, settings_for(rows, DEVICE))


def check_adjusted(width: int) -> None:
    rows = [each | {"wants_scores": 1} for each in ADJUSTED] + (ADJUSTED if ON_GPU else [])
    logits, shape = tied_logits(len(rows), width), (len(rows), width + ALIGNMENT - width % ALIGNMENT)
    drafts = torch.randint(width, (len(rows), 3), dtype=torch.int32)
    drafts[:, 2] = -1
    masks = torch.randint(256, (2, -(-width // 8)), dtype=torch.uint8)
    given = Adjustments(torch.randn(shape).round(), torch.randint(-20, 6, shape).clamp(min=0).int(), drafts, masks)
    expected = reference.adjust(logits, settings_for(rows, logits.device), given)
    logits, settings = logits.to(DEVICE), settings_for(rows, DEVICE)
    x = fused.adjust(logits, settings, Adjustments(*(each.to(DEVICE) for each in given)))
    torch.testing.assert_close(x.cpu(), expected, rtol=1e-6, atol=1e-6)
    compare_draws(x, logits, settings)


def check_broken_rows() -> None:
    logits = tied_logits(5, 300)
    logits[0], logits[1, 17], logits[2], logits[3, 205] = torch.nan, torch.nan, -torch.inf, torch.inf
    logits = logits.to(DEVICE)
    compare_draws(logits, logits, settings_for([{"top_k": 9 * (row % 2), "top_p": 0.8} for row in range(5)], DEVICE))


WIDE = 128_256 if ON_GPU else 4400
CHECKS: Checks = {
    **{f"sampling: among {width}": partial(check_draws, width) for width in (1, WIDE + 3)},
    "sampling: with biases, penalties and masks": partial(check_adjusted, WIDE),
    "sampling: broken rows": check_broken_rows,
}
