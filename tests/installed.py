"""python -m tests.installed PATH/TO/loramux: checks that an installed copy, far from this checkout, matches PEFT."""

import contextlib
import sys
import tempfile
from pathlib import Path

import pytest

from tests.serving import serve
from tests.tiny import load_oracle, make_adapter, make_model, oracle_logprobs


def main(command):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        model = make_model(Path(folder, "model"))
        adapter = make_adapter(model, Path(folder, "adapter"))
        with serve(model, command=[command], env={"PYTHONPATH": ""}) as server:
            server.add("tiny", adapter)
            reply = server.generate(
                input_ids=[5, 6], adapter_id="tiny", max_new_tokens=4, logprobs=True, ignore_eos=True
            )
        best = oracle_logprobs(load_oracle(model, adapter), [5, 6, *reply["output_ids"]])[1:-1].max(-1)
    assert reply["output_ids"] == best.indices.tolist()
    assert reply["output_logprobs"] == pytest.approx(best.values.tolist(), abs=1e-3)
    print(f"{command} generated {reply['output_ids']}, as PEFT does.")


if __name__ == "__main__":
    main(sys.argv[1])
