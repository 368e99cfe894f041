"""The inspection of an adapter with no server. It downloads only the base's files that the answer depends on."""

import asyncio
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import httpx

from loramux.app.common.errors import Problem
from loramux.app.common.files import read_file
from loramux.app.common.hardware import choose_dtype
from loramux.app.registry.packer.base_form import BaseForm
from loramux.app.registry.packer.inspector import Inspector
from loramux.app.registry.packer.protocol import Summary
from loramux.app.registry.sources.hub import fetch_from_hub
from loramux.app.registry.store.staging import StagedUpload
from loramux.base_model.config import ModelImpl, ModelRejected
from loramux.base_model.implementations import open_checkpoint
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.download import fetch_model
from loramux.base_model.loader.names import INDEX, module_of
from loramux.lora.adapter import AdapterRejected
from loramux.lora.peft.reader import compared_modules
from loramux.lora.peft.saved import open_adapter

MAX_DOWNLOAD = 8 << 30


def inspect_offline(
    model: str, revision: str | None, adapter: str, dtype: str, max_rank: int, impl: ModelImpl
) -> tuple[Summary, str]:
    """The summary, and the dtype that it holds for. Raises AdapterRejected or ModelRejected."""
    checkpoint = open_checkpoint(fetch_model(model, revision, weights=False), impl=impl)
    if dtype == "auto":
        dtype = choose_dtype("cuda", checkpoint.folder)
    with tempfile.TemporaryDirectory(prefix="loramux-") as scratch:
        folder = _fetch_adapter(adapter, Path(scratch, "adapter"))
        if not Path(model).is_dir() and (
            modules := compared_modules(open_adapter(folder, checkpoint, max_rank), checkpoint)
        ):
            checkpoint = open_checkpoint(_fetch_weights(model, checkpoint, modules, Path(scratch)), impl=impl)
        summary = Inspector(checkpoint, model, getattr(torch, dtype), max_rank).inspect(folder)
        summary.warnings += BaseForm(checkpoint.folder, model, None, impl).warnings(summary.trained_on)
        return summary, dtype


def _fetch_adapter(source: str, into: Path) -> Path:
    if not source.startswith("hf://"):
        if not Path(source).is_dir():
            raise AdapterRejected(f"{source!r} is not a folder. Name the adapter's folder, or hf://org/repo.")
        return Path(source)
    into.mkdir()
    try:
        asyncio.run(fetch_from_hub(source, StagedUpload(into), MAX_DOWNLOAD))
    except Problem as problem:
        raise AdapterRejected(problem.detail) from problem
    return into


def _fetch_weights(name: str, checkpoint: Checkpoint, modules: set[str], scratch: Path) -> Path:
    """A folder with the snapshot's small files, and only the shards that hold these modules."""
    snapshot = checkpoint.folder
    try:
        if not (snapshot / INDEX).exists():
            hf_hub_download(name, "model.safetensors", revision=snapshot.name)
            return snapshot
        shards = read_file(snapshot / INDEX, dict[str, Any])["weight_map"]
        ours = dict(zip(shards, checkpoint.our_names(list(shards)), strict=True))
        shards = {key: shard for key, shard in shards.items() if module_of(ours[key]) in modules}
        for shard in set(shards.values()):
            hf_hub_download(name, shard, revision=snapshot.name)
    except (OSError, ValueError, KeyError, httpx.HTTPError) as error:
        raise ModelRejected(
            f"The adapter holds whole matrices to compare with {name!r}, whose weights did not download: {error}. "
            "Check the network and HF_TOKEN."
        ) from error
    folder = scratch / "base" / snapshot.name
    folder.mkdir(parents=True)
    for path in snapshot.iterdir():
        if path.name != INDEX:
            (folder / path.name).symlink_to(path)
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    return folder
