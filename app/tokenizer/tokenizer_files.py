"""Loading a tokenizer with transformers, from the base's files or from an adapter's laid over them."""

import hashlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from loramux.app.common.files import decode_file, read_file, text_of
from loramux.app.tokenizer.encoding import TokenizerSettings
from loramux.lora.peft.files import MODEL_CONFIG, TEMPLATES, TOKENIZER_SETTINGS, VOCABULARY

SETTINGS = "tokenizer_config.json"
TOKENIZER_FILE = re.compile(f"{VOCABULARY}|{TOKENIZER_SETTINGS}")
BPE_PAIR = {"vocab.json", "merges.txt"}


class _Config(Struct):
    """The fields of tokenizer_config.json that decide how it is loaded."""

    tokenizer_class: str | None = None
    fix_mistral_regex: bool | None = None


def tokenizer_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: content for name, content in files.items() if TOKENIZER_FILE.fullmatch(name)}


@contextmanager
def laid_over(base: Path, own: Mapping[str, bytes]) -> Iterator[Path]:
    """A temporary folder with an adapter's tokenizer files, and those of the base's that do not override them."""
    hidden = [TEMPLATES, "additional_chat_templates", *map(re.escape, own)]  # templates are read apart
    if vocabulary := {name for name in own if re.fullmatch(VOCABULARY, name)}:
        if vocabulary < BPE_PAIR:
            raise ValueError(f"{min(vocabulary)} needs {min(BPE_PAIR - vocabulary)} beside it")
        hidden.append(VOCABULARY)
    if SETTINGS in own:
        hidden.append(TOKENIZER_SETTINGS)
        # For some families, transformers corrects the class that the base's files name. Another class is meant.
        if vocabulary and _class(decode_file(SETTINGS, own[SETTINGS], _Config)) not in ("", _class(_config(base))):
            hidden.append(re.escape(MODEL_CONFIG))
    files = dict(own)
    with tempfile.TemporaryDirectory(prefix="loramux-") as temporary:
        folder = Path(temporary)
        for path in base.iterdir():
            if re.fullmatch("|".join(hidden), path.name):
                continue
            if path.name == MODEL_CONFIG or TOKENIZER_FILE.fullmatch(path.name):
                files[path.name] = path.read_bytes()
            else:
                (folder / path.name).symlink_to(path.absolute())
        for name, content in files.items():  # transformers takes no byte-order mark
            (folder / name).write_bytes(content if name.endswith(".model") else text_of(name, content).encode())
        yield folder


def _config(folder: Path) -> _Config:
    return read_file(folder / SETTINGS, _Config) if (folder / SETTINGS).exists() else _Config()


def _class(config: _Config) -> str:
    name = (config.tokenizer_class or "").removesuffix("Fast")
    return "TokenizersBackend" if name == "PreTrainedTokenizer" else name  # its name since transformers 5


def load_tokenizer(folder: Path) -> tuple[Tokenizer, TokenizerSettings]:
    """Raises ValueError."""
    # The files decide, as they did for the trainer. Unless told so, transformers warns of Mistral's regex, even
    # for other families, and advises an argument that no user of a server can pass.
    fix = bool(_config(folder).fix_mistral_regex)
    try:
        loaded: Any = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, fix_mistral_regex=fix
        )
        tokenizer: Tokenizer = loaded.backend_tokenizer
        settings = TokenizerSettings(
            {name: str(token) for name, token in loaded.special_tokens_map.items()},
            set(loaded.all_special_ids) - {None},  # an empty token, such as some pad tokens, has no id
            loaded.eos_token_id,
            loaded.pad_token_id,
            int(min(loaded.model_max_length, 2**31)),
            loaded.truncation_side,
        )
    except (MemoryError, KeyboardInterrupt):
        raise
    except BaseException as error:  # tokenizers raises Exception itself, and a panic in Rust is not even that
        raise ValueError(f"the tokenizer does not load ({str(error).strip()[:300]})") from error
    if tokenizer.get_vocab_size() <= len(tokenizer.get_added_tokens_decoder()):
        raise ValueError(f"{type(loaded).__name__} finds no vocabulary in the tokenizer's files")
    tokenizer.no_truncation()  # trainers save these two into tokenizer.json
    tokenizer.no_padding()
    return tokenizer, settings


def digest_of(tokenizer: Tokenizer, pipeline: bytes) -> bytes:
    """Equal for tokenizers that do the same. `pipeline` is its JSON, which leaves one setting out."""
    return hashlib.sha256(pipeline + bytes([tokenizer.encode_special_tokens])).digest()
