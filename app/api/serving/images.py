"""A chat's images: their limits, their places among its tokens, and their stay in the engine."""

import asyncio
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import msgspec
from PIL import Image

from loramux.app.api.limits import check_limit
from loramux.app.api.serving.context import current_context
from loramux.app.api.serving.image_files import ImageFile, decode_image, open_image
from loramux.app.common.errors import Problem
from loramux.app.common.messages import ForgetPixels, MultimodalConfig, Pixels, PlacedImage
from loramux.app.common.settings import Settings
from loramux.app.engine.client import EngineClient
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer
from loramux.kernels.host import processors

DECODERS = min(4, processors())  # each holds a few copies of one image, at its full size
NO_IMAGES = (
    "This server takes only text. Remove the images, or serve Qwen3.5 with its vision tower and "
    "preprocessor_config.json, and with --max-images above 0."
)


class ModelInput(msgspec.Struct):
    ids: list[int]
    images: dict[int, ImageFile] = {}  # by the position of its first token


class Images:
    """Checks and decodes the images of chats, and keeps their pixels in the engine while requests use them."""

    def __init__(self, settings: Settings, engine: EngineClient) -> None:
        self.mm_config: MultimodalConfig | None = None  # known once started
        self._settings, self._engine = settings, engine
        self._decoders = ThreadPoolExecutor(DECODERS, "images")
        self._users: Counter[bytes] = Counter()  # by digest
        # Pillow's own check stops a GIF that takes memory while its header is read. It also sees our scaled copies.
        Image.MAX_IMAGE_PIXELS = max(settings.max_image_pixels, 1 << 22)
        warnings.filterwarnings("ignore", module=r"PIL\.")  # about users' files

    def check(self, chat: Chat) -> None:
        if chat.images and not self.mm_config:
            raise Problem("images_not_supported", NO_IMAGES)
        check_limit(len(chat.images), "images", self._settings.engine, "max_images")

    def place(self, chat: Chat, ids: list[int], tokenizer: ModelTokenizer, limit: int) -> ModelInput:
        """Widen each image's one token among the ids to as many as it takes. For a thread."""
        if not (chat.images and (mm_config := self.mm_config)):
            return ModelInput(ids)
        if tokenizer.image_scaling:
            mm_config = tokenizer.image_scaling.within(mm_config)
        files = [open_image(path, url, mm_config, self._settings) for path, url in chat.images.items()]
        if len(ids) > limit:
            return ModelInput(ids)
        _check_places(chat, ids.count(mm_config.token), tokenizer.token_text(mm_config.token))
        encoded, done = ModelInput([]), 0
        for file in files:
            place = ids.index(mm_config.token, done)
            encoded.ids.extend(ids[done:place])
            encoded.images[len(encoded.ids)] = file
            encoded.ids.extend([mm_config.token] * file.tokens)
            done = place + 1
        encoded.ids.extend(ids[done:])
        return encoded

    async def send(self, images: dict[int, ImageFile], salt: str, held: ExitStack) -> list[PlacedImage]:
        """Decode them, and leave their pixels with the engine until `held` closes."""
        if not images:
            return []
        assert self.mm_config
        _hold_memory(sum(file.tokens for file in images.values()) * self.mm_config.side**2 * len("RGB"))
        placed, loop = [], asyncio.get_running_loop()
        for start, file in images.items():  # one at a time, so that requests take turns
            pixels, rows, columns = await loop.run_in_executor(self._decoders, decode_image, file, salt)
            self._use(pixels)
            held.callback(self._release, pixels.digest)
            placed.append(PlacedImage(start, rows, columns, pixels.digest))
        return placed

    def _use(self, pixels: Pixels) -> None:
        if not self._users[pixels.digest]:
            self._engine.send(pixels)
        self._users[pixels.digest] += 1

    def _release(self, digest: bytes) -> None:
        self._users[digest] -= 1
        if not self._users[digest]:
            del self._users[digest]
            self._engine.send(ForgetPixels(digest))


def _check_places(chat: Chat, places: int, token: str) -> None:
    """Only the template may write the token, or an image could land where the text put one."""
    count = len(chat.images)
    if places > count or token.encode() in msgspec.json.encode([chat.messages, chat.tools, chat.template_kwargs]):
        detail = f"The text holds {token}, which marks an image's place. Remove it: the chat template writes those."
        raise Problem("invalid_messages", detail)
    if places < count:
        detail = (
            f"The chat template writes {token} for {places} of the {count} images. Use one that writes it for each."
        )
        raise Problem("invalid_messages", detail)


def _hold_memory(size: int) -> None:
    """A small file can hold many pixels, so those count with the bodies of open requests."""
    context = current_context.get()
    if size > (room := context.buffers.most(context.caller) - context.body_bytes):
        detail = f"Decoded, the images take {size:,} bytes, and the request has room for {room:,}."
        raise Problem("image_too_large", f"{detail} Send fewer or smaller ones, or raise --max-buffered-bytes.")
    context.hold(size)
