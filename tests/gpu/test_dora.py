"""On a GPU, DoRA's norms come from the weights that are there."""

from pathlib import Path

import pytest
import torch

from loramux.app.common.messages import FinishDora
from loramux.app.engine.dora import DoraFinisher
from loramux.app.engine.runner.row_norms import RowNorms
from loramux.base_model.decoder import Decoder
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.memory.packed import pack, packed_size
from loramux.lora.peft.reader import build_adapter
from loramux.lora.peft.saved import open_adapter
from tests.support.adapters.kinds import KINDS
from tests.support.engine.resident_norms import assert_same_vectors
from tests.support.models.checkpoints import FORMATS, WHOLE_BLOCKS, write_quantized
from tests.support.models.tiny import make_model, oracle_logprobs
from tests.support.server.serving import serve

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
SHAPE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}
FORMS = {name: FORMATS[name] for name in ("gptq_desc_act", "w8a8", "nf4", "mixed")} | {"blocks": WHOLE_BLOCKS}
KIND = KINDS["biases_dora"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("dora")
    with torch.device(DEVICE):
        model = make_model(root / "model", dtype=torch.bfloat16, attention_bias=True, **SHAPE)
    return model, KIND.write(model, root / "dora")


@pytest.mark.parametrize("form", [None, "fp8", *FORMS])
def test_gains_and_biases_are_the_packers(folders, tmp_path, form):
    (model, folder), dtype = folders, torch.bfloat16
    if form in FORMS:
        model, _ = write_quantized(model, tmp_path, FORMS[form], device=DEVICE)
    checkpoint = Checkpoint(Path(model), "fp8" if form == "fp8" else None)
    specs, saved = checkpoint.linear_specs, open_adapter(folder, checkpoint, 64)

    def packed(resident_norms):
        adapter = build_adapter(saved, checkpoint, resident_norms=resident_norms)
        host = torch.zeros(packed_size(adapter, specs, dtype), dtype=torch.uint8, pin_memory=DEVICE == "cuda")
        pack(adapter, specs, dtype, host)
        return host

    finisher = DoraFinisher(RowNorms(Decoder(checkpoint, dtype, torch.device(DEVICE)), found := packed(True), specs))
    finisher.add(FinishDora(1, 0))
    while not (answers := finisher.advance()):
        pass
    assert answers[0].finish == "stop"
    assert_same_vectors(found, packed(False), specs, dtype)


def test_through_a_server(folders):
    (model, folder), ids = folders, KIND.prompt(folders[0], 100)
    flags = "--max-running", 2, "--max-step-tokens", 128, "--kv-memory", "16MiB", "--adapter-memory", "64MiB"
    with serve(model, *flags, "--dtype", "bfloat16", env={"LORAMUX_DEVICE": DEVICE}) as server:
        server.add("a", folder)
        reply = server.generate(input_ids=ids, adapter_id="a", max_new_tokens=60, logprobs=True, ignore_eos=True)

    def expected(dtype):
        logprobs = oracle_logprobs(KIND.oracle(model, folder, dtype, DEVICE), ids + reply["output_ids"])
        return logprobs[len(ids) - 1 : -1].gather(1, torch.tensor(reply["output_ids"])[:, None])[:, 0]

    exact = expected(torch.float32)
    assert (torch.tensor(reply["output_logprobs"]) - exact).norm() <= 2 * (expected(torch.bfloat16) - exact).norm()
