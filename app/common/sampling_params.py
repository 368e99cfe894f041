"""How the engine chooses a sequence's tokens."""

from msgspec import Struct

MAX_SAMPLING_MASK = 16_384  # ids for one token


class ThinkingBudget(Struct, frozen=True):
    """Once a reply has so many `tokens`, any reasoning that is open gets the `closer` as its next token."""

    tokens: int
    closer: int
    openers: list[tuple[int, ...]]  # each opens reasoning, at the reply's start or right after a closer
    opened: bool  # by the prompt


class TokenRules(Struct, frozen=True, kw_only=True):
    """The biases and bans of a model's generation_config.json, with those that a request adds."""

    allowed: list[int] = []  # if there are any, no other token is drawn
    suppressed: bytes = b""  # one bit for each token, highest first: whether it is never drawn
    suppressed_first: list[int] = []  # not drawn as the first new token
    sequence_bias: list[tuple[tuple[int, ...], float]] = []  # added to the last id's logit, after the other ids
    no_repeat_ngram_size: int = 0
    thinking_budget: ThinkingBudget | None = None


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request's sampling parameters: validated, with the model's defaults filled in."""

    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    rules: bytes = b""  # TokenRules as msgpack, which the engine decodes once for all of a model's requests
    seed: int = 0  # in [0, 2**63)
    stop_token_ids: list[int] = []  # with the EOS ids, unless the request ignores those
    logprobs: bool = False
    prompt_logprobs: bool = False
    top_logprobs: int = 0
    processed_logprobs: bool = False
    logprob_token_ids: list[int] = []  # scored wherever a token is
    prompt_logprob_token_ids: list[list[int]] = []  # in their place for the prompt: a list for each of its last tokens
    sampling_mask: bool = False  # needs `logprobs`

    def named_in_prompt(self, position: int, prompt_length: int) -> list[int]:
        """The ids that are scored beside the prompt's token at that position."""
        if not (rows := self.prompt_logprob_token_ids):
            return self.logprob_token_ids
        return rows[position - prompt_length] if prompt_length - position <= len(rows) else []
