"""A prompt, which its choices share inside the engine, and the group and tenant that it counts for."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

from msgspec.structs import replace

from loramux.app.common.messages import EngineRequest, Grammar, Logprob
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.span import PAGE_SIZE


@dataclass(eq=False, slots=True)
class Tenant:
    """Whoever sends requests, at one priority. The tenants of a priority share the batch equally."""

    name: str
    priority: int
    groups: int = 0  # that have not ended
    running: int = 0  # sequences
    running_groups: int = 0


@dataclass(eq=False, slots=True)
class Group:
    """The prompts that one HTTP request brought: a single one, or a trainer's batch of them."""

    id: int
    tenant: Tenant
    waiting: dict["SharedPrompt", None] = field(default_factory=dict)  # an ordered set
    unfinished: int = 0  # sequences
    running: int = 0
    grammars: dict[Grammar, Grammar] = field(default_factory=dict)  # one copy of each


class SharedPrompt:
    """One request to the engine. A choice becomes a Sequence only when it is next to start: until then it is an id."""

    def __init__(self, request: EngineRequest, group: Group, max_context: int) -> None:
        self.id = request.id
        self.group = group
        self.traced = request.traced
        self.priority = group.tenant.priority
        self.waiting = OrderedDict.fromkeys(request.ids)  # its choices that are in the queue
        self.started = 0  # those that have left it, and have not ended
        self.prefilled = False  # an earlier step has run its whole prompt

        self.sampling = sampling = request.sampling
        self.vocab_size = request.vocab_size
        self.adapter = request.adapter
        self.key = request.adapter.key if request.adapter else None
        self.adapter_start = request.adapter_start
        self.images = request.images
        self.routed_from = request.routed_from
        self.grammar = request.grammar and group.grammars.setdefault(request.grammar, request.grammar)
        self.stops = frozenset(sampling.stop_token_ids).union(self.grammar.eos_ids if self.grammar else ())
        self.tokens = array("i", request.input_ids)
        self.limit = min(len(self.tokens) + sampling.max_new_tokens, max_context)
        self.pooling = request.pooling
        self.memory = request.memory
        self.prediction = array("i", request.prediction) if request.prediction else None

        self.scored = 0  # prompt positions whose next token has been scored
        self.logprobs: list[Logprob] | None = [] if sampling.prompt_logprobs else None  # None again once they are sent

        self.root = sha256(b"salt:" + request.cache_salt.encode()).digest()
        self._adapter_tag = sha256(f"{self.adapter_start}:{self.key}".encode()).digest() if self.key else b""
        self._image_tags: dict[int, bytes] = {}  # by the start of the page that an image starts in
        for image in request.images:
            page = image.start // PAGE_SIZE * PAGE_SIZE
            self._image_tags[page] = self._image_tags.get(page, b"") + b"image at %d:" % image.start + image.digest

    @property
    def unscored(self) -> bool:
        return self.sampling.prompt_logprobs and self.scored < len(self.tokens) - 1

    @property
    def prefilling(self) -> bool:
        """Whether one choice is computing pages or logprobs that the others can take over if they wait."""
        shared = len(self.tokens) > PAGE_SIZE or self.sampling.prompt_logprobs
        return shared and self.started > 0 and not self.prefilled

    @cached_property
    def page_keys(self) -> list[bytes]:
        """Of the prompt's whole pages."""
        keys: list[bytes] = []
        self.extend_keys(keys, self.root, self.tokens, len(self.tokens) // PAGE_SIZE)
        return keys

    def extend_keys(self, keys: list[bytes], root: bytes, tokens: "array[int]", count: int) -> None:
        """Add keys up to `count` pages. Each covers all that its KV depends on, so equal keys mean equal KV.

        Pages that end before the adapter starts have the base model's keys.
        """
        key = keys[-1] if keys else root
        for start in range(len(keys) * PAGE_SIZE, count * PAGE_SIZE, PAGE_SIZE):
            end = start + PAGE_SIZE
            tag = self._adapter_tag if end > self.adapter_start else b""
            key = sha256(key + tokens[start:end].tobytes() + tag + self._image_tags.get(start, b"")).digest()
            keys.append(key)

    def sampling_of(self, id: int) -> SamplingParams:
        """A grammar's masks see to `min_new_tokens`, since only they know whether the text can go on."""
        sampling = self.sampling
        least = 0 if self.grammar else sampling.min_new_tokens
        return replace(sampling, seed=(sampling.seed + id - self.id) % 2**63, min_new_tokens=least)
