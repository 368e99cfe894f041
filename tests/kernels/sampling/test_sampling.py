import pytest
import torch

from loramux.kernels.sampling import reference as sampling

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("width", [1, 258, 4096, 9001])
def test_gumbel_argmax_draws_what_its_reference_does(width):
    pytest.importorskip("triton")
    from loramux.kernels.sampling import cuda as sampling_cuda

    torch.manual_seed(width)
    scores = torch.randn(12, width).mul(2).round()  # with ties
    scores[::3, : width // 2] = -torch.inf
    scores -= scores.amax(1, keepdim=True)
    keys = torch.randint(-(2**63), 2**63 - 1, (12,)) * (torch.arange(12) % 4 > 0)
    drawn = sampling_cuda.gumbel_argmax(scores.to(DEVICE), keys.to(DEVICE))
    assert drawn.tolist() == sampling.gumbel_argmax(scores, keys).tolist()


def test_mix_is_splitmix64():
    """The first two outputs of its reference implementation, from a state of 0."""
    outputs = sampling.mix(torch.tensor([1, 2]) * sampling.GOLDEN).tolist()
    assert [output % 2**64 for output in outputs] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
