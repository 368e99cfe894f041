"""Launches every kernel with every setting that a card can be given. The tensors are empty, as nothing runs.

The settings come from the server's own tables and rules, which are asked about steps of every size. The shapes are
few, as a kernel's memory follows its tiles. Split-K changes no tile, so not every number of splits is launched.
"""

from functools import cache
from itertools import product

import torch

from benchmarks.rig import DTYPE, LLAMA_8B, Rig
from loramux.app.doctor.checks.recurrent import drafts_step, recurrent_step
from loramux.app.doctor.checks.two_way import RUNS
from loramux.base_model.layers.kv_cache import GPU_HEAD_WIDTHS
from loramux.kernels.attention import two_way_kernel
from loramux.kernels.attention.metadata import AttentionShape, CacheView
from loramux.kernels.attention.sinks import apply_sinks
from loramux.kernels.attention.triton_backend import TritonAttention
from loramux.kernels.drafting.propose import ProposerState, propose
from loramux.kernels.elementwise.activation import activate, gate
from loramux.kernels.elementwise.norm import add_norm, finish
from loramux.kernels.elementwise.rope import rope
from loramux.kernels.gdn.operands import GDNShape, GDNTensors
from loramux.kernels.gdn.triton_backend import TritonGDN
from loramux.kernels.gemm import batch_invariant, weight_only
from loramux.kernels.gemm.block_fp8 import block_fp8_gemm
from loramux.kernels.gemm.fp8_decode import fp8_decode_gemm
from loramux.kernels.gemm.int8 import int8_gemm
from loramux.kernels.gemm.packing import LONGEST_CHUNK, PLANES, Packed
from loramux.kernels.gemm.rescale import rescale
from loramux.kernels.kv_copy.triton_copy import TritonPageCopy
from loramux.kernels.lora import head, sgmv
from loramux.kernels.lora.embedding import adapt_embedding
from loramux.kernels.lora.epilogue import NO_LORA
from loramux.kernels.lora.prefill_activation import activate_prefill
from loramux.kernels.lora.row_lists import TableChange
from loramux.kernels.mamba.operands import MambaShape, MambaTensors
from loramux.kernels.mamba.triton_backend import TritonMamba
from loramux.kernels.mla import fused as mla
from loramux.kernels.mla.reference import MLAWeights
from loramux.kernels.moe import tuning
from loramux.kernels.moe.fused import fused_moe
from loramux.kernels.moe.grouped_gemm import grouped_gemm
from loramux.kernels.moe.lora import expert_lora
from loramux.kernels.moe.operands import Experts, ExpertWeights, Routing, Stack
from loramux.kernels.moe.routing import FEW_TOKENS, partial_logits
from loramux.kernels.moe.sorting import ADAPTED_ROWS, ExpertTiles
from loramux.kernels.operands import HeadLayout, Input, Norm, OutputNorm, QkvTarget
from loramux.kernels.sampling.fused import launch_every_variant
from loramux.kernels.tuning.fp8_gemm import Fp8Chooser, Fp8Launch, fp8_choices
from loramux.kernels.tuning.lora import invariant_tilings, lora_tilings

CPU, FP8 = torch.device("cpu"), torch.float8_e4m3fn
TOKENS = [2**n for n in range(13)]  # every rule changes at a power of two
INPUTS, SPLIT_INPUTS, OUTPUTS = 896, 8192, (1024, weight_only.WIDE)
# With which a whole chunk has the most scales. bnb_fp4 differs from nf4 only in its table.
GROUPS = {"int4": 32, "int8": 64, "fp8": 128, "fp4": 16, "mxfp4": 32, "nf4": 32}
SEMAPHORES = torch.empty(1, dtype=torch.int32)


def empty(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype)


def floats(*shape):
    return torch.empty(shape)


def packed(code, outputs, inputs, group=None):
    group = group or GROUPS[code]
    plane = min(group, LONGEST_CHUNK // PLANES[code])
    words = empty(inputs // plane // PLANES[code], outputs, plane, dtype=torch.int16)
    return Packed(code, inputs, group, words, SEMAPHORES, floats(outputs) if code == "fp4" else None)


@cache
def rig_of(fp8):
    return Rig(LLAMA_8B._replace(hidden=1024, intermediate=3584), layers=1, ranks=[8], tokens=4, device=CPU, fp8=fp8)


def no_gemm(x, weight, *rest):
    return empty(len(x.values), len(weight))


def launch_layers(card, rig):
    """Whole layers, without adapters and with each of their tilings. And a slice whose width is not aligned."""
    for tiling in [None, *lora_tilings(card), *invariant_tilings(card)]:
        rig.forward([(4, 0)], tiling, no_gemm)()
    for tiling in lora_tilings(card)[0], lora_tilings(card)[-1]:
        sgmv.expand(rig.ops([(4, 0)], tiling).plan, 0, (1,), empty(4, 1), tiling, tiling.launches["expand_out"])


def launch_families(card, rig):
    """Qwen3's and Gemma's norms and GELU, Phi-3's narrow heads, GLM's pairs, gates, and an FP8 cache."""
    tiling, fp8 = lora_tilings(card)[-1], card.has_fp8
    batch, y, ops = rig.batch, empty(4, 48 * 128), rig.ops([(4, 0)], tiling)
    head_norm, row_norm = OutputNorm(empty(2, 128), 1e-6, (32, 8), start=4096), OutputNorm(y[:1], 1e-6, start=4096)
    to = QkvTarget(*batch.cos_sin_caches.values(), batch.positions, batch.slots, empty(4, 32, 128), batch.states[0])
    for epilogue in NO_LORA, ops._epilogue(rig.layers[0].qkv, y):
        finish(y, head_norm, epilogue)
        add_norm(y, row_norm, y, Norm(y[0], 1e-6), fp8, epilogue)
        rope(y, head_norm._replace(bare=8), HeadLayout(128), to, epilogue)
    finish(y, None, epilogue)
    finish(y, row_norm, ops._owners(0))
    activate(y, "gelu_pytorch_tanh", fp8)
    activate_prefill(ops.plan, 2, y, "gelu_pytorch_tanh", empty(4, 24 * 128), tiling)
    activate(y, "relu2", False)
    rope(y, None, HeadLayout(128, query_growth=(0.1, 16384)), to._replace(cos_sin=floats(4, 2)))
    rope(y, None, HeadLayout(96), to._replace(cos_sin=floats(4, 48)))
    rope(y, None, HeadLayout(128, interleaved=True), to._replace(cos_sin=floats(4, 64)))
    rope(y, head_norm, HeadLayout(128, gated=True), to._replace(cos_sin=floats(4, 32)), epilogue)
    rope(y, None, HeadLayout(128), to._replace(cache=to.cache[..., :0, :]))
    if fp8:
        rope(y, None, HeadLayout(128, False, 0.5, 2.0), to._replace(cache=to.cache.to(FP8)))
    gate(to.queries, to.queries, silu=True)
    gate(to.queries[:, :1], empty(4, 1, 1), silu=False)


def launch_embedding_and_head():
    changes, arena, x = [(TableChange(replaced=1, rank=8), [0])], empty(16, dtype=torch.uint8), empty(1, 4096)
    adapt_embedding(changes, arena, empty(1, dtype=torch.int64), x)
    head.replace_norms(changes, arena, x, 1e-6, x)
    for logits in empty(1, 1024), floats(1, 1024):
        head.replace_logits(changes, arena, x, logits)
        head.finish_logits(changes, arena, x, logits, 1024)


def launch_gdn():
    """At Qwen3.5's widths, which are the largest that are served."""
    shape = GDNShape(16, 32, 128, 128, 4)
    y, backend, weights = empty(3, shape.rates_at + 2 * shape.heads), TritonGDN(shape), floats(4, shape.channels)
    backend.plan(recurrent_step([(1, 0, 0, -1, 0), (2, 1, 1, -1, 0)], CPU))
    backend.run(y, GDNTensors(weights, weights, y, weights), empty(3, 32, 128))
    backend.plan(drafts_step(CPU))
    backend.run(y, GDNTensors(weights, weights, y, weights, empty(1, 8, 1)), empty(3, 32, 128))


def launch_mamba(state):
    """With Nemotron 3 Nano's heads."""
    shape = MambaShape(64, 64, 8, state, 4)
    y, backend, filters = empty(3, shape.outputs), TritonMamba(shape), floats(5, shape.channels)
    backend.plan(recurrent_step([(1, 0, 0, -1, 0), (2, 1, 1, -1, 0)], CPU))
    backend.run(y, MambaTensors(filters, floats(4), y, floats(4)), y)
    backend.plan(drafts_step(CPU), fixed=True)
    backend.run(y, MambaTensors(filters, floats(4), y, floats(4), empty(1, 3, 1)), y)


def launch_mla(rig, adapted):
    """DeepSeek's widths, with a latent for the queries and without."""
    heads, norm = 16, Norm(empty(1536), 1e-6)
    weights = MLAWeights(2, None, norm, empty(heads, 512, 128), empty(heads, 128, 512), True)
    to = QkvTarget(floats(4, 64), rig.batch.positions, rig.batch.slots, empty(4), empty(4))
    mla.compress(empty(4, heads * 192 + 576), weights, to)
    mla.compress(empty(4, 1536 + 576), weights._replace(query_norm=norm), to, adapted)
    for tokens, epilogue in product(TOKENS, (NO_LORA, adapted)):
        mla.absorb(empty(tokens, heads * 192), weights, to, epilogue)
        mla.emit(empty(tokens, heads, 512), weights, epilogue)
    for tokens in TOKENS:  # GLM-4.7-Flash's keys, which take several steps
        mla.absorb(empty(tokens, heads * 256), weights._replace(keys=empty(heads, 512, 192)), to, adapted)


def launch_attention(card):
    """The card's table, and the settings of `--deterministic`. Heads of 64 have gpt-oss's sinks."""
    for width, cached in product(GPU_HEAD_WIDTHS, (DTYPE, FP8)):
        if cached == FP8 and (not card.has_fp8 or width == 512):
            continue
        shape, queries = AttentionShape(8, 2, width, None, 1.0, DTYPE, cached), empty(4, 8, width)
        view, cache = CacheView(sinks=floats(8) if width == 64 else None), empty(2, 1, 16, 2, width, dtype=cached)
        for workspace in None, floats(1 << 20):
            TritonAttention(shape, 16, 4, CPU, workspace=workspace).run(queries, cache, queries, view)
    apply_sinks(empty(1, 64, 64), floats(1, 64), floats(64))


def launch_two_way(card):
    """At the widest heads of each tile."""
    for width, cached in [(256, DTYPE), (512, DTYPE), *[(256, FP8)] * card.has_fp8]:
        shape, queries = AttentionShape(8, 2, width, 1024, 1.0, DTYPE, cached), empty(4, 8, width)
        cache = empty(2, 1, 16, 2, width, dtype=cached)
        two_way_kernel.attend_runs(RUNS, SEMAPHORES, queries, cache, queries, CacheView(), shape)


def launch_gemms(card):
    """Each form of weight, by default and with `--deterministic`."""
    for tokens, outputs in product(TOKENS, OUTPUTS):
        x, rows = empty(tokens, INPUTS), floats(outputs)
        for code in GROUPS:
            weight_only.packed_gemm(x[: weight_only.MANY_TOKENS], packed(code, outputs, INPUTS), None, SEMAPHORES)
            batch_invariant.packed(x, packed(code, outputs, INPUTS), None)
        int8_gemm(x, empty(outputs, INPUTS, dtype=torch.int8), rows, None, SEMAPHORES)
        batch_invariant.int8(x, empty(outputs, INPUTS, dtype=torch.int8), rows, None)
        batch_invariant.dense(empty(outputs, INPUTS), None)(x)
        batch_invariant.head(x, empty(outputs, INPUTS), torch.float32)
        if card.has_fp8:
            weight = empty(outputs, INPUTS, dtype=FP8)
            block_fp8_gemm(x, weight, floats(1, 1), None, SEMAPHORES)
            batch_invariant.block_fp8(x, weight, floats(1, 1), None)
            batch_invariant.gemm(Input(empty(tokens, INPUTS, dtype=FP8), rows), weight, rows, None, DTYPE)
    for code in GROUPS:
        weight_only.dequantize_then_gemm(empty(1, INPUTS), packed(code, 64, INPUTS), None)
    x = empty(128, SPLIT_INPUTS, dtype=torch.float16)
    weight_only.packed_gemm(x, packed("int4", 1024, SPLIT_INPUTS, group=128), x[0], SEMAPHORES)
    weight_only.packed_gemm(x, packed("bnb_fp4", 1024, SPLIT_INPUTS, group=64), x[0], SEMAPHORES)
    int8_gemm(x, empty(1024, SPLIT_INPUTS, dtype=torch.int8), floats(1024), x[0], SEMAPHORES)


def launch_fp8_gemms(card):
    """The table's shapes, and three that the rule splits in its three ways."""
    choose, shapes = Fp8Chooser(card), {(choice.outputs, choice.inputs) for choice in fp8_choices(card)}
    for tokens, shape in product(TOKENS, sorted(shapes | {(8192, 3072), (3072, 3072), (1024, 3584)})):
        if isinstance(launch := choose(tokens, shape), Fp8Launch):
            x, scales = empty(tokens, shape[1], dtype=FP8), floats(shape[0])
            fp8_decode_gemm(Input(x, scales), empty(*shape, dtype=FP8), scales, None, DTYPE, SEMAPHORES, launch)
    rescale(empty(1, 64), floats(1), floats(64), empty(64))


def stack_of(code, experts=4, outputs=1024, inputs=1024):
    rows = experts * outputs
    if code.startswith("packed "):
        return Stack(packed(code.removeprefix("packed "), rows, inputs), outputs)
    dtype = {"16 bits": DTYPE, "int8": torch.int8}.get(code, FP8)
    scales = {"16 bits": None, "block fp8": floats(1, 1)}.get(code, floats(rows))
    return Stack(empty(rows, inputs, dtype=dtype), outputs, scales)


def launch_expert_gemms(card, lora):
    """Each form with the rule's tilings, that of `--deterministic` and the table's."""
    x, unread = empty(4, 1024), empty(4, 4, dtype=torch.int32)
    for code in ["16 bits", "int8", *["fp8", "block fp8"] * card.has_fp8, *(f"packed {code}" for code in GROUPS)]:
        stacks = (stack_of(code),)
        tilings = [tuning.choose_tiling(ExpertWeights(stacks, stacks), tokens, card) for tokens in TOKENS]
        tilings += [entry.tiling for entry in tuning.tuned(card) if entry.shape.code == code]
        for tiling in [*tilings, tuning.INVARIANT_TILING]:
            tiles = ExpertTiles(unread, unread, unread, tiling.rows)
            for launch in tiling.gate_up, tiling.down:
                grouped_gemm(Input(x), unread, stacks, x, tiles, launch)
            expert_lora(lora.header, lora.arena, 1, 2, 2, x, tiles._replace(rows=ADAPTED_ROWS), x, tiling.lora)


def launch_experts(card, lora):
    """The kernels around the GEMMs: each way to route and to activate, and the router's two sizes of tile."""
    x, router, plain = empty(1, 1024), empty(128, 1024), stack_of("16 bits", 128)
    shuffled = stack_of("packed int4", 128)._replace(orders=SEMAPHORES)
    grouped = Routing(8, sigmoid=True, groups=8, top_groups=4, correction=floats(128))
    for epilogue, routing, weights in (
        (lora, Routing(8), ExpertWeights((plain, shuffled), (stack_of("fp8", 128) if card.has_fp8 else plain,))),
        (NO_LORA, grouped, ExpertWeights((plain, plain), (plain._replace(bias=empty(1)),), "clamped")),
    ):
        fused_moe(x, x, Experts(router, None, routing, weights), epilogue)
        partial_logits(empty(2 * FEW_TOKENS, 1024), router, router[0], epilogue=epilogue)


def launch_drafting():
    integers = empty(2, 8, dtype=torch.int64)
    propose(ProposerState.new(1, CPU), integers, integers.int(), integers, integers[0], None, 8, 0.05)


def launch_page_copies():
    copy, places = TritonPageCopy([empty(2, 512, dtype=torch.uint8)]), empty(1, dtype=torch.int32)
    for launch in copy.gather, copy.scatter:
        launch(places, empty(1, 512, dtype=torch.uint8))


def launch_all(card):
    rig = rig_of(card.has_fp8)
    ops = rig.ops([(4, 0)], lora_tilings(card)[0])
    launch_layers(card, rig)
    launch_families(card, rig)
    launch_embedding_and_head()
    launch_page_copies()
    launch_every_variant(DTYPE, empty(1, dtype=torch.int64))
    launch_gdn()
    launch_drafting()
    launch_mamba(128)
    launch_mamba(256)
    launch_mla(rig, ops._epilogue(None, rig.batch.hidden))
    launch_attention(card)
    launch_two_way(card)
    launch_gemms(card)
    if card.has_fp8:
        launch_fp8_gemms(card)
    launch_expert_gemms(card, ops._owners(0))
    launch_experts(card, ops._owners(0))
