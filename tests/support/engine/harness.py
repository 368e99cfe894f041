"""An engine in this process, with adapter folders packed into its host memory."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import torch

from loramux.app.common.messages import EngineRequest, EngineSettings, Failure, HostAdapter, Logprob, Pooling
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.core import EngineCore
from loramux.base_model.implementations import open_checkpoint
from loramux.lora import embedding_head
from loramux.lora.memory.extents import aligned
from loramux.lora.memory.packed import pack, packed_size
from tests.support.adapters.reading import read_adapter


@dataclass
class Result:
    """All of one sequence's Outputs, joined."""

    request: EngineRequest
    tokens: list[int] = field(default_factory=list)
    scores: list[Logprob] = field(default_factory=list)
    prompt_scores: list[Logprob] | None = None
    cached_tokens: int = 0
    accepted_tokens: int = 0
    finish: str | None = None
    failure: Failure | None = None
    routed_experts: bytes = b""
    embedding: torch.Tensor | None = None  # or a head's scores

    @property
    def ids(self):
        return self.request.input_ids + self.tokens

    @property
    def logprobs(self):
        """Of the last len(logprobs) of `ids`: the prompt's but the first, if asked for, and then the reply's."""
        return torch.tensor([score.logprob for score in (self.prompt_scores or []) + self.scores])

    def expected(self, oracle_logprobs):
        """The same from an oracle's [len(ids), vocab], as `tiny.oracle_logprobs(oracle, result.ids)` gives it."""
        chosen = oracle_logprobs[:-1].gather(1, torch.tensor(self.ids[1:])[:, None])[:, 0]
        return chosen[len(chosen) - len(self.logprobs) :]


class Harness:
    """harness = Harness(EngineSettings(model_folder=...), {"a": folder})
    [result] = harness.run([harness.request([0, 5, 6], "a", max_new_tokens=4, logprobs=True)])
    """

    def __init__(self, settings: EngineSettings, adapters=None, overlap=None, ranks=None, timed=False):
        """`adapters` maps names to PEFT folders, or to Adapters that have been read already. See also ranks.py.

        Unless it is `timed`, the scheduler learns no costs, so that its steps do not depend on the clock.
        """
        checkpoint = open_checkpoint(Path(settings.model_folder), settings.quantize, settings.model_impl)
        dtype = getattr(torch, settings.dtype)
        read = {
            name: read_adapter(Path(each), checkpoint, settings.max_rank) if isinstance(each, str | Path) else each
            for name, each in (adapters or {}).items()
        }
        self.adapters, self.vocab_sizes, offset = {}, {None: checkpoint.config.vocab_size}, 0
        for name, adapter in read.items():
            self.adapters[name] = HostAdapter(name, offset, packed_size(adapter, checkpoint.linear_specs, dtype))
            self.vocab_sizes[name] = embedding_head.vocab_size(adapter.extras, checkpoint.config.vocab_size)
            offset += aligned(self.adapters[name].size)
        self.host = torch.zeros(max(offset, 1), dtype=torch.uint8, pin_memory=settings.device == "cuda")
        if ranks:
            self.host = ranks.host
        for name, place in self.adapters.items():
            pack(read[name], checkpoint.linear_specs, dtype, self.host[place.offset : place.offset + place.size])
        self.engine = ranks.engine(settings, overlap) if ranks else EngineCore(settings, self.host, overlap)
        if settings.device == "cuda":
            from loramux.kernels.compiling.flashinfer_modules import wait_for_builds  # needs the `cuda` extra

            wait_for_builds()
        if not timed:
            result = self.engine.executor.result
            self.engine.executor.result = lambda batch: result(batch)._replace(seconds=None)
        self.results = {}
        self.load = None
        self.evicted = []
        self._ids = itertools.count(1)

    def request(
        self,
        input_ids,
        adapter=None,
        *,
        adapter_start=0,
        cache_salt="",
        grammar=None,
        pooling=None,
        images=(),
        n=1,
        tenant="",
        routed_from=None,
        **sampling,
    ):
        """`pooling` is a Pooling, or "last" or "mean" for such an embedding."""
        if isinstance(pooling, str):
            pooling = Pooling(0 if pooling == "mean" else len(input_ids) - 1, len(input_ids))
        return EngineRequest(
            id=min(itertools.islice(self._ids, n)),
            n=n,
            tenant=tenant,
            input_ids=list(input_ids),
            sampling=SamplingParams(**{"max_new_tokens": 0 if pooling else 8} | sampling),
            vocab_size=self.vocab_sizes[adapter],
            adapter=None if adapter is None else self.adapters[adapter],
            adapter_start=adapter_start,
            cache_salt=cache_salt,
            grammar=grammar,
            pooling=pooling,
            images=list(images),
            routed_from=routed_from,
        )

    def submit(self, request):
        """Returns its first choice. `results` has them all."""
        self.results |= {id: Result(request) for id in request.ids}
        self.engine.handle(request)
        return self.results[request.id]

    def step(self):
        report = self.engine.step()
        self.load = report.load
        self.evicted += report.evicted
        for output in report.outputs:
            result = self.results[output.id]
            assert result.finish is None, "an Output came after the last"
            result.tokens += output.tokens
            result.accepted_tokens += len(output.tokens[1:])
            result.scores += output.scores or []
            result.routed_experts += output.routed_experts or b""
            if output.prompt_scores is not None:
                for id in result.request.ids:
                    assert self.results[id].prompt_scores is None, "the prompt's scores came twice"
                    self.results[id].prompt_scores = output.prompt_scores
            if output.pooled:
                result.embedding = torch.frombuffer(bytearray(output.pooled), dtype=torch.float32)
            if output.finish:
                result.finish, result.failure = output.finish, output.failure
                result.cached_tokens = output.cached_tokens
        return report

    def record_missed_masks(self):
        """Returns a list that gets a sequence's id whenever it loses a step to a late mask."""
        missed, update = [], self.engine.scheduler.update

        def recording(news):
            missed.extend(getattr(news, "missed", ()))
            update(news)

        self.engine.scheduler.update = recording
        return missed

    def run(self, requests=()):
        """Submit all at once, and step until the engine is idle."""
        results = [self.submit(request) for request in requests]
        while self.engine.busy:
            self.step()
        return results
