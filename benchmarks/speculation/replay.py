"""The steps that known replies would take, by the server's own drafter and with no model."""

from loramux.app.common.messages import EngineRequest, EngineSettings, OpenMemory, Output
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.prompt import Group, SharedPrompt, Tenant
from loramux.app.engine.scheduler.interface import SchedulerOutput
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.drafter import Drafter

MAX_NEW_TOKENS = 96


class Replay:
    """A CPU server that is sent one request at a time. A turn is a prompt's ids and its reply's."""

    def __init__(self, speculate, stop_ids, remembers=True):
        self._drafter = Drafter(EngineSettings(model_folder="", speculate=speculate), overlap=False, forced={})
        self._sampling = SamplingParams(max_new_tokens=MAX_NEW_TOKENS, stop_token_ids=stop_ids)
        self._served = 0
        if remembers:
            self._drafter.handle(OpenMemory(0))

    def learn(self, turns):
        for prompt, reply in turns:
            self._give(self._start(prompt), reply)

    def steps(self, turns):
        """For each turn."""
        return [self._run(prompt, reply) for prompt, reply in turns]

    def _run(self, prompt, reply):
        sequence, steps, done = self._start(prompt), 0, 0
        while done < len(reply):
            draft, right = self._drafter.drafts.get(sequence.id, []), 0
            while right < len(draft) and draft[right] == reply[done + right]:
                right += 1
            self._give(sequence, reply[done : done + right + 1])
            steps, done = steps + 1, done + right + 1
            self._drafter.propose([sequence], in_flight=False)
        return steps

    def _start(self, prompt):
        self._served += 1
        request = EngineRequest(id=self._served, input_ids=prompt, sampling=self._sampling, vocab_size=0, memory=0)
        shared = SharedPrompt(request, Group(request.id, Tenant("", 0)), len(prompt) + MAX_NEW_TOKENS)
        sequence = Sequence(shared, request.id)
        sequence.decoding = True
        return sequence

    def _give(self, sequence, tokens):
        sequence.tokens.extend(tokens)
        sequence.length += len(tokens)
        self._drafter.record(SchedulerOutput(sampled=[sequence]), [Output(sequence.id, tokens)])
