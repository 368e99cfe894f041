"""Edits to a saved model's config and tensors."""

import json

from safetensors.torch import load_file, save_file


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | changes))
    return folder


def edit_tensors(edit):
    def apply(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        edit(tensors)
        save_file(tensors, folder / "model.safetensors")

    return apply


def configured(**changes):
    return lambda folder: edit_config(folder, **changes)
