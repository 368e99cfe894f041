"""The base model's codec, and those of adapters that bring text files of their own."""

import asyncio
import codecs
import json
import tempfile
from pathlib import Path

from loramux.app.errors import Problem
from loramux.app.recent import Recent
from loramux.app.text.codec import Codec, temporary_files_failed

KEPT = 16  # a large vocabulary takes about 100 MB, and adapters with equal files share one
TEMPLATES = {"chat_template.jinja", "chat_template.json", "additional_chat_templates"}
TOKENIZER_SETTINGS = {"special_tokens_map.json", "added_tokens.json"}


class Codecs:
    def __init__(self, model_folder: Path, chat_template: str | None) -> None:
        self.base = Codec(model_folder, chat_template)
        self._folder = model_folder
        self._own: Recent[str, asyncio.Task[Codec]] = Recent(KEPT)

    async def of_adapter(self, key: str, files: dict[str, bytes]) -> Codec:
        loading = self._own.get(key) or asyncio.create_task(self._load_or_forget(key, files))
        return await asyncio.shield(self._own.keep(key, loading))

    async def _load_or_forget(self, key: str, files: dict[str, bytes]) -> Codec:
        """No failure is kept, even if the requests that waited for it have gone."""
        try:
            return await asyncio.to_thread(self.load, files)
        except Exception as error:
            self._own.pop(key, None)
            for cause in (error, error.__cause__):
                if isinstance(cause, OSError) and cause.errno:  # transformers also raises it for bad files, with none
                    raise temporary_files_failed(cause) from error
            if not isinstance(error, ValueError):
                raise
            raise Problem(
                422,
                "adapter_refused",
                f"The adapter's own text files are unusable: {error}. Save them again or remove them, and register it "
                "again.",
            ) from None

    def load(self, files: dict[str, bytes]) -> Codec:
        """Lay the adapter's files over the base's, less those of the base's that would override them."""
        files = {name: content.removeprefix(codecs.BOM_UTF8) for name, content in files.items()}
        hidden = set(files)
        settings = json.loads(files.get("tokenizer_config.json", b"{}"))
        if not isinstance(settings, dict):
            raise ValueError("tokenizer_config.json is not a JSON object")
        own_template = bool(hidden & TEMPLATES or settings.get("chat_template"))
        if own_template:
            hidden |= TEMPLATES
        if "tokenizer_config.json" in files:
            hidden |= TOKENIZER_SETTINGS
        with tempfile.TemporaryDirectory(prefix="loramux-") as temporary:
            folder = Path(temporary)
            for path in self._folder.iterdir():
                if path.name not in hidden:
                    (folder / path.name).symlink_to(path.absolute())
            for name, content in files.items():
                (folder / name).write_bytes(content)
            return Codec(folder, None if own_template else self.base.chat_template)
