import torch

from loramux.kernels.sampling import reference as sampling


def test_mix_is_splitmix64():
    """The first two outputs of its reference implementation, from a state of 0."""
    outputs = sampling.mix(torch.tensor([1, 2]) * sampling.GOLDEN).tolist()
    assert [output % 2**64 for output in outputs] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
