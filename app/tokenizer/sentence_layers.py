"""The modules of sentence-transformers that follow pooling, as functions of one float32 vector."""

import math
from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np
import safetensors
from msgspec import Struct
from numpy.typing import NDArray

from loramux.app.common.files import decode_file

Vector = NDArray[np.float32]
Layer = Callable[[Vector], Vector]

ACTIVATIONS: dict[str, Layer] = {  # by their names in torch.nn
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.array([math.erf(each / math.sqrt(2)) for each in x], np.float32)) / 2,
}


class OnVector(Struct, kw_only=True, forbid_unknown_fields=True):
    """A module's config.json. It must act on the pooled vector, not on each token's."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _DenseConfig(OnVector, kw_only=True):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


def normalize(vector: Vector) -> Vector:
    length = np.linalg.norm(vector.astype(np.float64))
    return (vector / length).astype(np.float32) if length else vector


def dense(folder: str, config_file: bytes, weights_file: bytes, width: int) -> tuple[Layer, int]:
    """The layer, and the width of its output."""
    config = decode_file(f"{folder}/config.json", config_file, _DenseConfig)
    package, _, name = config.activation_function.rpartition(".")
    if not package.startswith("torch.nn") or name not in ACTIVATIONS:
        raise ValueError(f"{folder} has the activation {name!r:.60}, and only {', '.join(ACTIVATIONS)} are run")
    shape = config.out_features, width
    shapes = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if config.bias else {})
    if config.use_residual and config.out_features != width:
        shapes["residual.weight"] = shape
    tensors = _tensors(folder, weights_file, shapes)

    def layer(x: Vector) -> Vector:
        y = ACTIVATIONS[name](tensors["linear.weight"] @ x + tensors.get("linear.bias", 0))
        if config.use_residual:
            return y + (tensors["residual.weight"] @ x if "residual.weight" in tensors else x)
        return y

    return layer, config.out_features


def layer_norm(folder: str, weights_file: bytes, width: int) -> Layer:
    tensors = _tensors(folder, weights_file, {"norm.weight": (width,), "norm.bias": (width,)})
    return lambda x: (x - x.mean()) / np.sqrt(x.var() + 1e-5) * tensors["norm.weight"] + tensors["norm.bias"]


def _tensors(folder: str, content: bytes, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Vector]:
    file = f"{folder}/model.safetensors"
    try:
        saved = dict(safetensors.deserialize(content))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} cannot be read ({error})") from error
    if (found := {name: tuple(each["shape"]) for name, each in saved.items()}) != shapes:
        raise ValueError(f"{file} holds {found!r:.200}, and on this base its config needs {shapes}")
    tensors = {name: _float32(file, each["dtype"], each["data"]).reshape(shapes[name]) for name, each in saved.items()}
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise ValueError(f"{file} has NaN or infinite values")
    return tensors


def _float32(file: str, dtype: str, data: bytes) -> Vector:
    if dtype == "BF16":  # NumPy lacks it. It is the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype not in ("F32", "F16"):
        raise ValueError(f"{file} holds {dtype} values, not float32, bfloat16 or float16")
    return np.frombuffer(data, "<f4" if dtype == "F32" else "<f2").astype(np.float32, copy=False)
