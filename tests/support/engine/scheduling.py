"""A scheduler with a stand-in for the model, whose KV and recurrent state are a hash of all that they depend on."""

import itertools
from collections import Counter, defaultdict

import torch

from loramux.app.common.messages import EngineRequest, EngineSettings, Grammar, Pin
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.scheduler.encoder_cache import image_key
from loramux.app.engine.scheduler.scheduler import WITHDRAWN, Scheduler
from loramux.app.engine.span import PAGE_SIZE, window_reach
from loramux.kernels.attention.metadata import FORK_STRIDE

VOCAB = 50


def next_state(state, token, position, key, adapter_start):
    return hash((state, token, int(key) + 1 if key is not None and position >= adapter_start else 0))


def expected_tokens(request):
    tokens, state, reply = list(request.input_ids), 0, []
    key = request.adapter and request.adapter.key
    for position, token in enumerate(tokens):  # grows
        state = next_state(state, token, position, key, request.adapter_start)
        if position == len(tokens) - 1 and len(reply) < request.sampling.max_new_tokens:
            reply.append(state % VOCAB)
            if reply[-1] not in request.sampling.stop_token_ids:
                tokens.append(reply[-1])
    return reply


class Simulation:
    """Steps overlap as in the engine, and each takes one second."""

    def __init__(
        self,
        shelf,
        room,
        pages=1000,
        window=0,
        window_pages=0,
        states=0,
        homes=1,
        overlap=True,
        late=None,
        images=None,
        **settings,
    ):
        """`late` is a Random, which picks the masks of grammars that come late."""
        ranks = {"tensor_parallel": homes, "data_parallel_attention": homes > 1}
        self.settings = EngineSettings(model_folder="", **{"max_queue_wait": 1e9} | ranks | settings)
        self.shelf, self.pool, self.overlap, self.late = shelf, shelf.pool(room), overlap, late
        self.budget = Budget(0, pages, ((pages or 100) - 1) * PAGE_SIZE, window, window_pages, states)
        self.scheduler = Scheduler(self.settings, self.budget, self.pool, images=images)
        self.images, self.pieces_left = images, {}
        self.now, self.flight, self.ids = 0, None, itertools.count(1)
        self.kv, self.window_kv, self.states, self.last_tokens = {}, {}, {}, {}
        self.requests, self.tokens, self.ended, self.first_token = {}, defaultdict(list), {}, {}
        self.scored, self.draws, self.computed = defaultdict(list), Counter(), 0

    def submit(
        self,
        adapter=None,
        ids=(1, 2, 3),
        adapter_start=0,
        guided=False,
        n=1,
        group=None,
        tenant="",
        images=(),
        **sampling,
    ):
        """Returns the id of its first choice."""
        request = EngineRequest(
            id=min(itertools.islice(self.ids, n)),
            n=n,
            group=group,
            tenant=tenant,
            images=list(images),
            input_ids=list(ids),
            sampling=SamplingParams(**{"max_new_tokens": 10} | sampling),
            vocab_size=VOCAB,
            adapter=None if adapter is None else self.shelf.adapters[adapter],
            adapter_start=adapter_start,
            grammar=Grammar("regex", "", "", (VOCAB,)) if guided else None,
        )
        self.requests |= dict.fromkeys(request.ids, request)
        self.scheduler.submit(request, self.now)
        return request.id

    def pin(self, adapter):
        id = next(self.ids)
        self.requests[id] = command = Pin(id, self.shelf.adapters[adapter])
        self.scheduler.queue.pin(command, self.now)
        return id

    def step(self):
        """Returns the ids that ended."""
        self.now += 1
        self.pool.advance()
        if self.flight:
            self.withdraw(*self.flight)
        for sequence in [*self.scheduler.running.values(), *self.scheduler.preempted] if self.late else ():
            sequence.held = sequence.held and self.late.random() < 0.5
        flight = self.launch(self.scheduler.plan(self.now))
        if flight and not self.overlap:
            self.withdraw(*flight)
        if self.overlap:
            flight, self.flight = self.flight, flight
        if flight:
            self.scheduler.accept(*flight, {})
        outputs = self.scheduler.outbox.take()
        for output in outputs:
            assert output.id not in self.ended
            self.tokens[output.id] += output.tokens
            if output.tokens:
                self.first_token.setdefault(output.id, self.now)
            if output.finish:
                self.ended[output.id] = output
        return [output.id for output in outputs if output.finish]

    def withdraw(self, plan, tokens):
        for row, sequence in enumerate(plan.drawing):
            if sequence.guided and not sequence.ended and self.late.random() < 0.3:
                self.scheduler.withdraw(sequence)
                self.draws[sequence.id] -= 1
                tokens[row] = WITHDRAWN

    def encode(self, plan):
        """A large image takes three pieces."""
        work, left = plan.images, self.pieces_left
        for view in work.evicted:
            left.pop(view, None)
        assert sum(view.tokens for view in work.whole) <= self.images.step
        left |= dict.fromkeys(work.whole, 0)
        if work.piece:
            left[work.piece] = left.get(work.piece, 3) - 1
            if not left[work.piece]:
                self.scheduler.encoder_cache.finish(work.piece)
        assert sum(view.tokens for view in left) <= self.images.kept
        seated = {each.request_slot: each.images for each in self.scheduler.running.values()}
        for span in plan.spans:
            for image in seated[span.request_slot]:
                if image.start < span.start + span.length and span.start < image.start + image.tokens:
                    assert left[image_key(image, span.adapter, self.pool)] == 0

    def launch(self, plan):
        if self.images:
            self.encode(plan)
        if not plan.spans:
            return None
        assert sum(span.length for span in plan.spans) <= self.settings.max_step_tokens
        assert len({span.request_slot for span in plan.spans}) == len(plan.spans)
        assert all(0 <= span.request_slot < self.settings.max_running and 0 not in span.pages for span in plan.spans)
        for key in {span.adapter for span in plan.spans} - {None}:
            assert torch.equal(self.pool[key].data, self.shelf.bytes(self.shelf.adapters[int(key)]))
        self.computed += sum(span.length for span in plan.spans)
        hidden, written, runs = [], {}, []
        for span in plan.spans:
            state = self.kv[self.slot(span, span.start - 1)] if span.start else 0
            runs.append(run := [state])
            tokens = [self.last_tokens[span.request_slot]] if span.tokens is None else span.tokens
            for position, token in zip(range(span.start, span.start + span.length), tokens, strict=True):
                state = next_state(state, token, position, span.adapter, span.adapter_start)
                assert self.slot(span, position) not in written
                written[self.slot(span, position)] = state
                run.append(state)
                if position >= span.start + span.length - span.wanted:
                    hidden.append((position, state))
        self.kv |= written
        if self.budget.window:
            self.check_windows(plan.spans, runs)
        if self.budget.states:
            self.check_states(plan.spans, runs)
        assert len(hidden) == plan.wanted
        for sequence, row, positions in plan.prompts:
            self.scored[sequence.request.id] += [position for position, _ in hidden[row : row + len(positions)]]
        tokens = [hidden[row][1] % VOCAB for row in plan.rows]
        for sequence, token in zip(plan.drawing, tokens, strict=True):
            self.last_tokens[sequence.request_slot] = token
            self.draws[sequence.id] += 1
            self.check_history(sequence)
        return plan, tokens

    def check_windows(self, spans, runs):
        """A run has the hash before its span, and after each token. A step writes all its KV before it reads any."""

        def slot(span, position):
            assert 0 < span.window_pages[position // PAGE_SIZE] < self.budget.window_pages
            return span.dp_rank, span.window_pages[position // PAGE_SIZE], position % PAGE_SIZE

        for span, run in zip(spans, runs, strict=True):
            self.window_kv |= {slot(span, position): state for position, state in enumerate(run[1:], span.start)}
        for span in spans:
            for position in range(max(span.start - self.budget.window + 1, 0), span.start + span.length):
                assert self.window_kv[slot(span, position)] == self.kv[self.slot(span, position)]
        for each in self.scheduler.running.values():
            assert len(each.window_pages) - each.passed <= window_reach(self.budget.window) + (not each.decoding) * 4

    def check_states(self, spans, runs):
        users, written = defaultdict(set), {}
        for span, run in zip(spans, runs, strict=True):
            dp_rank, (*own, resume, fork, fork_tokens) = span.dp_rank, span.state
            read, write = resume or own[span.start % 2], own[(span.start + span.length) % 2]
            assert not span.start or self.states[dp_rank, read] == run[0]
            written[dp_rank, write] = run[-1]
            if fork:
                assert 0 < fork_tokens < span.length and fork_tokens % FORK_STRIDE == 0 and fork not in (read, write)
                written[dp_rank, fork] = run[fork_tokens]
            for slot in (read, write, fork):
                users[dp_rank, slot].add(span.request_slot)
        assert all(len(users[place]) == 1 and 0 < place[1] <= self.budget.states for place in written)
        self.states |= written

    def check_history(self, sequence):
        """Attention reads every page, and the stand-in only the last."""
        if sequence.id % 4 == 0:
            state = 0
            for position, token in enumerate(sequence.tokens[: sequence.computed]):
                state = next_state(state, token, position, sequence.key, sequence.adapter_start)
                assert self.kv[self.slot(sequence, position)] == state

    @staticmethod
    def slot(span, position):
        return span.dp_rank, span.pages[position // PAGE_SIZE], position % PAGE_SIZE

    def drain(self):
        for _ in range(20_000):
            if not (self.scheduler.busy or self.flight):
                return
            self.step()
        raise AssertionError("the scheduler never became idle")

    def keep_busy(self, steps, clients, until=lambda: False):
        """`clients` maps ids to adapters. Each asks again as soon as it has its answer."""
        for _ in range(steps):
            for id in self.step():
                if id in clients:
                    adapter = clients.pop(id)
                    clients[self.submit(adapter, max_new_tokens=10 + id % 11)] = adapter
            if until():
                return
