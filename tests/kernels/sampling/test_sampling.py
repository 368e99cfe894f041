import torch

from loramux.kernels.sampling import reference as sampling


def test_mix_is_splitmix64():
    """The first two outputs of its reference implementation, from a state of 0."""
    outputs = sampling.mix(torch.tensor([1, 2]) * sampling.GOLDEN).tolist()
    assert [output % 2**64 for output in outputs] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_a_row_gets_the_same_bits_among_any_rows_and_spare_columns():
    torch.manual_seed(0)
    logits = (3 * torch.randn(70, 1003)).bfloat16().float()  # with many ties
    scores = logits - logits.amax(1, keepdim=True)
    for function in (
        sampling.normalizers,
        lambda x: sampling.likeliest(x, 20 + len(x) % 7)[:, :20],
        lambda x: sampling.keep_top_p(x, torch.tensor(0.8))[:, :1003],
    ):
        for rows in (1, 3, 40):
            padded = torch.nn.functional.pad(scores[-rows:], (0, rows % 23), value=-torch.inf)
            assert function(padded).equal(function(scores)[-rows:])
    assert sampling.likeliest(scores, 20).equal(scores.sort(descending=True, stable=True).indices[:, :20])
