"""A scheduler with a stand-in for the model, whose KV and recurrent state are a hash of all that they depend on."""

import itertools
from collections import Counter, defaultdict

import torch

from loramux.app.common.messages import Cancel, EngineRequest, EngineSettings, Grammar, Pin
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.scheduler.encoder_cache import ImageKey
from loramux.app.engine.scheduler.interface import UNMASKED, ImageEncoded, MaskProgress, StepResult
from loramux.app.engine.scheduler.scheduler import Scheduler
from loramux.app.engine.scheduler.step_costs import Work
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
        dp_ranks=1,
        overlap=True,
        late=None,
        images=None,
        device=None,
        **settings,
    ):
        """`late` is a Random, which picks the masks of grammars that come late. `device` gives a Work's seconds."""
        self.device = device
        ranks = {"tensor_parallel": dp_ranks, "data_parallel_attention": dp_ranks > 1}
        self.settings = EngineSettings(model_folder="", **{"max_queue_wait": 1e9} | ranks | settings)
        self.shelf, self.pool, self.overlap, self.late = shelf, shelf.pool(room), overlap, late
        self.budget = Budget(room, pages, ((pages or 100) - 1) * PAGE_SIZE, window, window_pages, states)
        self.scheduler = Scheduler(self.settings, self.budget, images=images)
        self.batch, self.unmasked, self.load = self.scheduler.batch, set(), None
        self.on_device = set()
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
        priority=0,
        images=(),
        **sampling,
    ):
        """Returns the id of its first choice."""
        request = EngineRequest(
            id=min(itertools.islice(self.ids, n)),
            n=n,
            group=group,
            tenant=tenant,
            priority=priority,
            images=list(images),
            input_ids=list(ids),
            sampling=SamplingParams(**{"max_new_tokens": 10} | sampling),
            vocab_size=VOCAB,
            adapter=None if adapter is None else self.shelf.adapters[adapter],
            adapter_start=adapter_start,
            grammar=Grammar("regex", "", "", (VOCAB,)) if guided else None,
        )
        self.requests |= dict.fromkeys(request.ids, request)
        self.handle(request)
        return request.id

    def pin(self, adapter):
        id = next(self.ids)
        self.requests[id] = command = Pin(id, self.shelf.adapters[adapter])
        self.handle(command)
        return id

    def cancel(self, id):
        self.handle(Cancel(id))

    def handle(self, command):
        self.scheduler.handle(command, self.now)

    def poll(self):
        self.pool.apply(self.scheduler.prefetch())
        self.scheduler.update(self.pool.progress())

    def step(self):
        """Returns the ids that ended."""
        self.now += 1
        self.poll()
        if self.flight:
            self.miss_masks(self.flight)
        arrived = [id for id in sorted(self.unmasked) if self.late.random() < 0.5]
        self.unmasked.difference_update(arrived)
        self.scheduler.update(MaskProgress(arrived))
        flight = self.launch(self.scheduler.schedule(self.now, {}))
        if flight and not self.overlap:
            self.miss_masks(flight)
        if self.overlap:
            flight, self.flight = self.flight, flight
        if flight:
            self.scheduler.update(flight)
        report = self.scheduler.report()
        outputs, self.load = report.outputs, report.load
        assert self.on_device.isdisjoint(report.loaded) and self.on_device.issuperset(report.evicted)
        self.on_device = self.on_device.union(report.loaded).difference(report.evicted)
        for output in outputs:
            assert output.id not in self.ended
            self.tokens[output.id] += output.tokens
            if output.tokens:
                self.first_token.setdefault(output.id, self.now)
            if output.finish:
                self.ended[output.id] = output
        return [output.id for output in outputs if output.finish]

    def miss_masks(self, result):
        for row, sequence in enumerate(result.output.sampled):
            if sequence.prompt.grammar and not sequence.ended and self.late.random() < 0.3:
                self.scheduler.update(MaskProgress(missed=[sequence.id]))
                self.unmasked.add(sequence.id)
                self.draws[sequence.id] -= 1
                result.tokens[row] = UNMASKED

    def encode(self, output):
        """A large image takes three pieces."""
        work, left = output.images, self.pieces_left
        for view in work.evicted:
            left.pop(view, None)
        assert sum(view.tokens for view in work.whole) <= self.images.step
        left |= dict.fromkeys(work.whole, 0)
        if work.piece:
            left[work.piece] = left.get(work.piece, 3) - 1
            if not left[work.piece]:
                self.scheduler.update(ImageEncoded(work.piece))
        assert sum(view.tokens for view in left) <= self.images.kept
        for span in output.spans:
            for image in span.images:
                if image.start < span.start + span.length and span.start < image.start + image.tokens:
                    assert left[ImageKey.of(image, None)] == 0
                    assert not image.two_way or image.end <= span.start + span.length

    def launch(self, output):
        self.pool.apply(output.adapter_ops)
        if self.images:
            self.encode(output)
        if not output.spans:
            return None
        assert sum(span.length for span in output.spans) <= self.settings.max_step_tokens
        assert len({span.request_slot for span in output.spans}) == len(output.spans)
        assert all(0 <= span.request_slot < self.settings.max_running and 0 not in span.pages for span in output.spans)
        for key in {span.adapter for span in output.spans} - {None}:
            assert torch.equal(self.pool[key].data, self.shelf.bytes(self.shelf.adapters[int(key)]))
        self.computed += sum(span.length for span in output.spans)
        hidden, written, runs = [], {}, []
        for span in output.spans:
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
            self.check_windows(output.spans, runs)
        if self.budget.states:
            self.check_states(output.spans, runs)
        assert len(hidden) == output.hidden_rows
        for sequence, rows, _ in output.scored:
            self.scored[sequence.prompt.id] += [hidden[row][0] for row in rows]
        tokens = [hidden[row][1] % VOCAB for row in output.sample_rows]
        for sequence, token in zip(output.sampled, tokens, strict=True):
            self.last_tokens[sequence.request_slot] = token
            self.draws[sequence.id] += 1
            self.check_history(sequence)
        seconds = self.device and self.device(Work.of(output.spans))
        return StepResult(output, tokens, {}, [[] for _ in output.scored], seconds=seconds)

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
        for each in self.batch.running.values():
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
                state = next_state(state, token, position, sequence.key, sequence.prompt.adapter_start)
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
