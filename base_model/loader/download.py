"""Find a base model's folder, downloading it if it is named on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import httpx  # the client that the hub uses, whose errors are not those of ours

from loramux.base_model.config import ModelImpl, ModelRejected
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.quantization.config import read_quant_config

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
OTHER_FORMATS = ["original/*", "onnx/*", "consolidated*"]
PICKLED_HEAD = "pytorch_model.bin"


def fetch_model(name: str, revision: str | None = None, weights: bool = True, impl: ModelImpl = "auto") -> Path:
    if name and Path(name).is_dir():
        if (Path(name) / "adapter_config.json").exists() and not (Path(name) / "config.json").exists():
            raise ModelRejected(f"{name} is an adapter. Serve its base model, then use `loramux adapters add`.")
        return Path(name).resolve()
    if name[:1] in "./~":
        raise ModelRejected(f"There is no folder {name!r}. Name a model's folder, or a model on the Hugging Face hub.")
    folder = _download(name, revision, SMALL_FILES)
    if not weights:
        return folder
    if not any(folder.glob("*.safetensors")):
        # Refuse a model that cannot be served before fetching gigabytes of it.
        read_quant_config(folder, read_config(folder, impl).quantization)
    return _download(name, revision, [*SMALL_FILES, "*.safetensors"])


def fetch_draft_head(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).resolve()
    if name[:1] in "./~":
        raise ModelRejected(f"There is no folder {name!r}. Give --draft `mtp`, a folder, or a name on the hub.")
    folder = _download(name, None, ["*.json", "*.safetensors"])
    return folder if any(folder.glob("*.safetensors")) else _download(name, None, ["*.json", PICKLED_HEAD])


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=OTHER_FORMATS,
            local_files_only=constants.HF_HUB_OFFLINE,  # for a commit, it would ask the hub for a listing even then
        )
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise ModelRejected(
            f"The model {name!r} is not a folder, and the Hugging Face hub did not give it: {error} "
            "Check the name, and set HF_TOKEN if the model is gated or private. HF_HUB_OFFLINE=1 uses only the cache."
        ) from error
    return Path(folder)
