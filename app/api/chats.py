"""From a chat to token ids, through its template and with room for its images."""

import asyncio
from collections import defaultdict

from loramux.app.api.callers import Caller
from loramux.app.api.images import Images, ModelInput
from loramux.app.text.codec import Chat, Codec
from loramux.app.text.renderer import Renderer, render


class Chats:
    def __init__(self, base: Codec, images: Images, max_wait: float) -> None:
        self._base, self._images = base, images
        # One for each key, so that none waits for another's templates.
        self._renderers: defaultdict[Caller, Renderer] = defaultdict(lambda: Renderer(max_wait))

    async def encode(self, chat: Chat, codec: Codec, caller: Caller, limit: int) -> ModelInput:
        """As with `Codec.encode`, more ids than `limit` may be only a start."""
        self._images.check(chat)
        confined = None
        if codec.chat_template != self._base.chat_template:
            confined = await self._renderers[caller].render(await asyncio.to_thread(codec.template_job, chat))

        def encode() -> ModelInput:
            text = render(codec.template_job(chat)) if confined is None else confined
            return self._images.place(chat, codec.encode(text, limit, special_tokens=False), codec, limit)

        return await asyncio.to_thread(encode)
