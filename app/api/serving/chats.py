"""From a chat to token ids, through its template and with room for its images."""

from loramux.app.api.serving.images import Images, ModelInput
from loramux.app.api.tool_parsers.history import fitted
from loramux.app.tokenizer.codec import Chat, Codec


class Chats:
    def __init__(self, images: Images) -> None:
        self._images = images

    async def encode(self, chat: Chat, codec: Codec, limit: int) -> ModelInput:
        """As with `Codec.encode`, more ids than `limit` may be only a start."""
        self._images.check(chat)

        def encode() -> ModelInput:
            text = codec.render(fitted(chat, codec))
            return self._images.place(chat, codec.encode(text, limit, special_tokens=False), codec, limit)

        return await codec.run(encode, renders=True)
