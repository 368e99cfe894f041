"""Tells an adapter's owner when it names a 4-bit base, and the server has that base in another form.

One store serves every form of its base, so this is worked out for each reply and is not kept with the adapter.
"""

import re
from pathlib import Path

from loramux.base_model.config import ModelImpl
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.quantization.config import read_quant_config

NAMED_FORMS = (  # the first that matches a word of the name counts
    ("dynamic nf4", r"unsloth.bnb.4bit"),
    ("gptq", r"gptq(?!.(?:int8|8.?bits?))"),
    ("awq", r"awq"),
    ("compressed-tensors", r"w4a16"),
    ("fp4", r"bnb.(?:4.?bit.)?fp4"),
    ("nf4", r"nf4|4.?bit"),
)


class BaseForm:
    """The form in which one server has its base's weights."""

    def __init__(self, folder: Path, name: str, quantize: str | None, impl: ModelImpl = "auto") -> None:
        stored = read_quant_config(folder, read_config(folder, impl).quantization)
        self._form = quantize or stored.bitsandbytes_form or stored.method
        self._own_name = model_name(name) if stored.method else None

    def warnings(self, trained_on: str | None) -> list[str]:
        name = model_name(trained_on or "")
        wanted = next(
            (form for form, words in NAMED_FORMS if re.search(rf"(?:^|[-_.])(?:{words})(?:$|[-_.])", name)), None
        )
        # Unsloth's have double quantization. Other names do not tell.
        alike = [wanted] if "unsloth" in (trained_on or "").lower() else [wanted, f"{wanted}-single"]
        if wanted is None or name == self._own_name or self._form in alike:
            return []
        served = f"in {self._form}" if self._form else "unquantized"
        cure = ", or its 16-bit original with --quantize nf4" if wanted == "nf4" else ""
        return [
            f"The adapter was trained on the 4-bit base {trained_on!r} ({wanted}), and this base is served {served}. "
            f"Those are other weights, so its answers differ from the trained ones. Serve that checkpoint{cure}."
        ]


def model_name(name: str) -> str:
    """In lower case, without its owner or folder."""
    parts = [part for part in re.split(r"[/\\]", name.lower()) if part] or [""]
    cached = [part.rpartition("--")[2] for part in parts if part.startswith("models--")]  # the hub's cache
    return (cached or parts)[-1]
