"""EAGLE-3 heads that the `speculators` package writes, against its own forward pass.

It needs an older transformers than the other tests, so it is skipped but in an environment that has it.
"""

import pytest
import torch
from transformers import AutoConfig

from tests.support.engine.draft_heads import assert_logits_are, watch_head
from tests.support.engine.speculation import guess_at_any_cost, spell
from tests.support.models.draft_heads import SHARP, over_vocabulary, random
from tests.support.models.tiny import VOCAB, load_oracle, make_adapter, make_model

speculators = pytest.importorskip("speculators")
SIZES = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
HEADS = {
    "plain": ("llama", {}, {}),
    "normed residual": ("llama", {"attention_bias": True}, {"norm_before_residual": True, "norm_before_fc": True}),
    "3.1": ("qwen3", {}, {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [0, 3, 4, 7]}),
    "two layers": ("qwen3", {"num_hidden_layers": 2}, {"draft_vocab_size": VOCAB}),
}


def make_head(model, folder, kind, sizes, options):
    from speculators.config import SpeculatorsConfig, VerifierConfig
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    use = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=str(model), architectures=["LlamaForCausalLM"]),
    )
    layer, options = AutoConfig.for_model(kind, **SIZES | sizes), {"draft_vocab_size": 90} | options
    config = Eagle3SpeculatorConfig(transformer_layer_config=layer, speculators_config=use, **options)
    config.transformer_layer_config._attn_implementation = "eager"
    head = Eagle3DraftModel(config)
    torch.manual_seed(0)
    for name, weight in head.named_parameters():
        weight.data = random(*weight.shape) * (SHARP if name == "lm_head.weight" else 1)
    tokens = torch.randperm(VOCAB)[: head.draft_vocab_size].sort().values
    head.load_vocab_mappings(torch.isin(torch.arange(VOCAB), tokens), tokens - torch.arange(len(tokens)))
    head.save_pretrained(folder)
    return head.eval(), tokens - torch.arange(len(tokens))


@pytest.mark.parametrize("name", HEADS)
def test_a_head_has_the_logits_of_speculators(start_guided, tmp_path, monkeypatch, name):
    from speculators.models.utils import resolve_target_layer_ids

    guess_at_any_cost(monkeypatch)
    model = make_model(tmp_path / "model", num_hidden_layers=7)
    adapter, (head, d2t) = make_adapter(model, tmp_path / "a"), make_head(model, tmp_path / "head", *HEADS[name])
    layers, logits = resolve_target_layer_ids(head.target_layer_ids, str(model)), []
    head.lm_head.register_forward_hook(lambda module, given, found: logits.append(found[0]))

    @torch.no_grad()
    def oracle(base, text, guesses):
        """Its pass n goes on from each position, with the tokens n further on."""
        ids = torch.tensor([text + guesses])
        states = base(input_ids=ids[:, :-1], output_hidden_states=True, tie_last_hidden_states=False).hidden_states
        logits.clear()
        head(torch.cat([states[n] for n in layers], 2), ids[:, 1:], 0 * ids[:, 1:], ttt_steps=len(guesses))
        return over_vocabulary(torch.stack(logits)[:, len(text) - 2], d2t, VOCAB)

    harness = start_guided(True, model, adapter, draft=str(tmp_path / "head"), speculate=4, max_step_tokens=16)
    guesses = watch_head(harness)
    harness.run([harness.request(spell(20, 0)), harness.request(spell(5, 1), "a")])
    assert_logits_are(harness, guesses(), oracle, {None: load_oracle(model), "a": load_oracle(model, adapter)})
