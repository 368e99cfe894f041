"""What constrained output and embeddings should be, by libraries other than the ones that make them."""

import regex
import torch

from loramux.app.common.messages import Grammar
from tests.support.models.tiny import EOS, make_tokenizer

TOKENIZER = make_tokenizer()
ASCII = {TOKENIZER.encode(chr(code), add_special_tokens=False)[0]: chr(code) for code in range(128)}


def grammar(model_folder, text, kind="regex"):
    return Grammar(kind, text, str(model_folder / "tokenizer.json"), (EOS,))


def text_of(tokens):
    return "".join(ASCII[token] for token in tokens if token != EOS)


def allowed(pattern, tokens, width):
    """[len(tokens), width]: which tokens could have stood at each place. `pattern` must match only ASCII."""
    masks = torch.zeros(len(tokens), width, dtype=torch.bool)
    for place, mask in enumerate(masks):
        text, compiled = text_of(tokens[:place]), regex.compile(pattern)
        mask[[id for id, char in ASCII.items() if compiled.fullmatch(text + char, partial=True)]] = True
        mask[EOS] = bool(compiled.fullmatch(text))
    return masks


@torch.no_grad()
def oracle_embedding(oracle, ids, pooling):
    states = oracle(input_ids=torch.tensor([ids], device=oracle.device), output_hidden_states=True).hidden_states
    rows = states[-1][0].float().cpu()
    return rows[pooling.start : pooling.end].mean(0)
