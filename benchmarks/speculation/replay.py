"""The steps that known replies would take, by the server's own drafter and with no model."""

import sys
from array import array

from loramux.app.common.messages import EngineRequest, EngineSettings, OpenMemory, Output
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.prompt import Group, SharedPrompt, Tenant
from loramux.app.engine.scheduler.interface import SchedulerOutput
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.depths import RowPrices
from loramux.app.engine.spec_decode.drafter import Drafter
from loramux.app.engine.spec_decode.memories import Memories
from loramux.app.engine.spec_decode.proposer import Proposer

MAX_NEW_TOKENS = 96


class Replay:
    """A CPU server that is sent one request at a time. A turn is a prompt's ids and its reply's."""

    def __init__(self, speculate, stop_ids, remembers=True):
        self._memories, settings = Memories(), EngineSettings(model_folder="", speculate=speculate)
        self._drafter = Drafter(settings, self._memories, RowPrices(None, True), overlap=False, ahead=False)
        self._sampling = SamplingParams(max_new_tokens=MAX_NEW_TOKENS, stop_token_ids=stop_ids)
        self._served = 0
        if remembers:
            self._memories.handle(OpenMemory(0))

    def learn(self, turns):
        for prompt, reply in turns:
            sequence = self._start(prompt)
            sequence.tokens.extend(reply)
            self._memories.note([sequence])
            self._memories.learn(sys.maxsize)

    def steps(self, turns):
        """For each turn."""
        return [self._run(prompt, reply) for prompt, reply in turns]

    def _run(self, prompt, reply):
        sequence, steps, done, drafter = self._start(prompt), 0, 0, self._drafter
        proposer = Proposer(array("i", prompt + reply[:1]), sequence.prompt, self._memories.tables)
        while done < len(reply):
            draft, right = drafter.drafts.get(sequence.id, []), 0
            while right < len(draft) and draft[right] == reply[done + right]:
                right += 1
            step, came = SchedulerOutput(sampled=[sequence]), reply[done : done + right + 1]
            sequence.tokens.extend(came)
            proposer.tokens[:] = sequence.tokens
            asked = drafter.plan(step, [sequence])
            drafter.record(step, [Output(sequence.id, came)], asked, [proposer.propose(asked.depth, asked.least, [])])
            drafter.replan([sequence])
            self._memories.learn(sys.maxsize)
            steps, done = steps + 1, done + len(came)
        return steps

    def _start(self, prompt):
        self._served += 1
        request = EngineRequest(
            id=self._served, input_ids=prompt, sampling=self._sampling, vocab_size=sys.maxsize, memory=0
        )
        shared = SharedPrompt(request, Group(request.id, Tenant("", 0)), len(prompt) + MAX_NEW_TOKENS)
        sequence = Sequence(shared, request.id)
        sequence.decoding = True
        return sequence
