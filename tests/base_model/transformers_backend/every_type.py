"""Goes through every causal model type of the installed transformers, with a tiny model and an all-linear adapter.

    python -m tests.base_model.transformers_backend.every_type                # writes docs/model-types.md
    python -m tests.base_model.transformers_backend.every_type gemma2 olmoe   # only prints these

Each must match PEFT or be refused with its cause. The exit status is 1 if one does neither.
"""

import argparse
import logging
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import peft
import structlog
import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from loramux.app.registry.packer.base_sampler import sample_base
from loramux.app.registry.store.base_identity import identify_base
from loramux.base_model.config import ModelRejected
from loramux.base_model.implementations import open_checkpoint
from loramux.base_model.loader.hf_config import NATIVE
from tests.support.adapters.kinds import WEIGHTS, Kind
from tests.support.engine.mixed_parity import ALL_LINEAR, largest_errors
from tests.support.engine.scored_runs import TOLERANCE
from tests.support.engine.top_logprobs import start
from tests.support.models.causal_types import PARTICULAR, tiny_config, write_tiny
from tests.support.models.tiny import generating_class
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "model-types.md"
MOST_WEIGHTS = 20_000_000
MATCHES, REFUSED, WRONG = "matches", "refused", "WRONG"
INTRODUCTION = """\
# Model types

This page is the output of `python -m tests.base_model.transformers_backend.every_type`, with transformers
{transformers} and PEFT {peft}. It makes a tiny model with random weights of each of the {total} causal or native types,
and an `all-linear` adapter. It runs base rows and the adapter's in one batch on a CPU, through chunked prompts and then
the prefix cache. A type matches if its logprobs are within {tolerance} of PEFT's. {matches} match, and {refused} are
refused. PEFT drops the pairs on `laguna`'s shared experts when it loads an adapter. They are served, and compared, as
trained. On `nemotron_h` it refuses `out_proj`, which the adapter leaves out.

A published model may set options that the tiny one does not, and then
[the check at the start](transformers.md#the-check-at-the-start) decides. [Support](support.md) says what has run on a
GPU and with published weights.
"""


class Outcome(NamedTuple):
    verdict: str
    detail: str
    error: float = 0.0


class _AsTrained(Kind):
    """PEFT renames laguna's shared experts wrongly as it loads an adapter, and drops their pairs. They are put back."""

    def oracle(self, model_folder, folder):
        oracle = super().oracle(model_folder, folder)
        dropped = {name for name, weight in oracle.named_parameters() if ".lora_B." in name and not weight.any()}
        names = dropped | {name.replace(".lora_B.", ".lora_A.") for name in dropped}
        saved = load_file(folder / WEIGHTS)
        oracle.load_state_dict({name: saved[name.replace(".default.", ".")] for name in names}, strict=False)
        return oracle


def try_type(model_type, root):
    folder, engines = root / "model", []

    def started(*arguments, **settings):
        engines.append(start(*arguments, **settings))
        return engines[0]

    try:
        try:
            config = tiny_config(model_type)
        except (StrictDataclassError, ValueError):  # then its config at full size must be enough to refuse it
            config = transformers.AutoConfig.for_model(model_type, **PARTICULAR.get(model_type, {}))
        config.save_pretrained(folder)
        family = open_checkpoint(folder).config.family  # many are refused by their config alone, and need no weights
        with torch.device("meta"):
            assert generating_class(config).from_config(config).num_parameters() < MOST_WEIGHTS, "Not tiny."
        write_tiny(folder, config)
        adapter = _AsTrained(ALL_LINEAR.config | {"exclude_modules": list(family.unadapted) or None})
        error = max(largest_errors(folder, {"adapter": adapter}, started).values())
        assert identify_base(folder, model_type) and sample_base(folder).tensors
    except ModelRejected as refusal:
        if "through transformers: " not in str(refusal) or " fails with " in str(refusal):
            raise  # that names no trait of the type, so the tiny model or our loader is at fault
        return Outcome(REFUSED, str(refusal).rpartition("through transformers: ")[2])
    decoder = engines[0].engine.runner.decoder
    way = "native" if decoder.config.impl == "native" else "graphs" if decoder.capturable else "no graphs"
    return Outcome(MATCHES if error <= TOLERANCE else WRONG, way, error)


def page(outcomes):
    def listed(verdict, detail):
        return [f"`{name}`" for name, each in outcomes.items() if each[:2] == (verdict, detail)]

    counts = {verdict: sum(each.verdict == verdict for each in outcomes.values()) for verdict in (MATCHES, REFUSED)}
    versions = {"transformers": transformers.__version__, "peft": peft.__version__}
    lines = [INTRODUCTION.format(total=len(outcomes), tolerance=TOLERANCE, **counts, **versions)]
    lines += ["## Served", "", "| How | Types | `model_type` |", "|---|---|---|"]
    for way, how in (
        ("native", "As a [native family](models.md#families)"),
        ("graphs", "[Through transformers](transformers.md)"),
        ("no graphs", "Through transformers, [with no CUDA graphs](transformers.md#on-a-gpu)"),
    ):
        lines.append(f"| {how} | {len(listed(MATCHES, way))} | {', '.join(listed(MATCHES, way))} |")
    causes = defaultdict(list)
    for name, each in outcomes.items():
        if each.verdict == REFUSED:
            causes[each.detail.replace("|", "\\|")].append(f"`{name}`")
    lines += ["", "## Refused", "", "| `model_type` | Because |", "|---|---|"]
    lines += [f"| {', '.join(names)} | {cause} |" for cause, names in sorted(causes.items(), key=lambda x: -len(x[1]))]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    chosen, outcomes = parser.parse_args().types, {}
    constants.HF_HUB_OFFLINE = True  # some types would look for kernels there
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    for model_type in chosen or sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *NATIVE}):
        with tempfile.TemporaryDirectory() as root:
            try:
                outcome = try_type(model_type, Path(root))
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                outcome = Outcome(WRONG, f"{error!r:.300} at {Path(place.filename).name}:{place.lineno}")
        outcomes[model_type] = outcome
        print(model_type, outcome.verdict, outcome.detail, f"{outcome.error:.1e}" if outcome.error else "", flush=True)
    if wrong := [name for name, each in outcomes.items() if each.verdict == WRONG]:
        sys.exit(f"Neither matched nor refused: {' '.join(wrong)}")
    if not chosen:
        PAGE.write_text(page(outcomes))


if __name__ == "__main__":
    main()
