"""A chat's images: their limits, their places among its tokens, and their stay in the engine."""

import asyncio
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import msgspec
from msgspec.structs import replace
from PIL import Image

from loramux.app.api.limits import check_limit
from loramux.app.api.serving.context import current_context
from loramux.app.api.serving.image_files import ImageFile, decode_image, open_image
from loramux.app.common.errors import Problem
from loramux.app.common.messages import ForgetPixels, MultimodalConfig, Pixels, PlacedImage
from loramux.app.common.settings import Settings
from loramux.app.engine.client import EngineClient
from loramux.app.tokenizer.image_processor import with_scaling
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer
from loramux.kernels.host import processors

DECODERS = min(4, processors())  # each holds a few copies of one image, at its full size
NO_IMAGES = (
    "This server takes only text. Remove the images, or serve a model with its vision tower and "
    "preprocessor_config.json, with --max-images above 0 and without --deterministic."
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

    def prepare(self, chat: Chat, tokenizer: ModelTokenizer) -> Chat:
        """The chat to render. Gemma's processor adds marks to the text, and its line breaks join those beside them."""
        if chat.images and not self.mm_config:
            raise Problem("images_not_supported", NO_IMAGES)
        check_limit(len(chat.images), "images", self._settings.engine, "max_images")
        if not (chat.images and self.mm_config and self.mm_config.marks):
            return chat
        token, start, end = map(tokenizer.token_text, (self.mm_config.token, *self.mm_config.marks))
        if self.mm_config.fit == "square":  # Gemma 3's template writes the first mark, and Gemma 4's the token
            return replace(chat, image_text=(start, f"\n\n{start}{token}{end}\n\n"))
        return replace(chat, image_text=(token, f"{start}{token}{end}"))

    def place(self, chat: Chat, ids: list[int], tokenizer: ModelTokenizer, limit: int) -> ModelInput:
        """Widen each image's one token among the ids to as many as it takes. For a thread."""
        if not (chat.images and (mm_config := self.mm_config)):
            return ModelInput(ids)
        if tokenizer.image_scaling:
            mm_config = with_scaling(mm_config, tokenizer.image_scaling)
        files = [open_image(path, url, mm_config, self._settings) for path, url in chat.images.items()]
        if len(ids) > limit:
            return ModelInput(ids)
        _check_places(chat, ids.count(mm_config.token), tokenizer.token_text(mm_config.token))
        encoded, done = ModelInput([]), 0
        for file in files:
            place = ids.index(mm_config.token, done)
            encoded.ids.extend(ids[done:place])
            encoded.images[len(encoded.ids)] = file
            encoded.ids.extend(_image_ids(file, tokenizer))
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
            placed.append(placed_image(start, rows, columns, pixels.digest, self.mm_config))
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


def placed_image(start: int, rows: int, columns: int, digest: bytes, mm_config: MultimodalConfig) -> PlacedImage:
    return PlacedImage(start, rows, columns, digest, gap=1 if mm_config.row_ends else 0, two_way=mm_config.two_way)


def _image_ids(file: ImageFile, tokenizer: ModelTokenizer) -> list[int]:
    token, row_ends, (rows, columns) = file.mm_config.token, file.mm_config.row_ends, file.grid
    if not row_ends:
        return [token] * file.tokens
    between, last = map(tokenizer.backend.token_to_id, row_ends)
    if between is None or last is None:
        detail = f"The tokenizer lacks {' or '.join(row_ends)}, which end an image's rows. Use the base model's."
        raise Problem("images_not_supported", detail)
    return ([token] * columns + [between]) * (rows - 1) + [token] * columns + [last]


def _check_places(chat: Chat, places: int, token: str) -> None:
    """Only the template may write the token, or an image could land where the text put one."""
    count, given = len(chat.images), msgspec.json.encode([chat.messages, chat.tools, chat.template_kwargs])
    if chat.image_text and token.encode() not in given:
        token = chat.image_text[0]
    if places > count or token.encode() in given:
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
