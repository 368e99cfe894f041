"""From a chat to token ids, through its template and with room for its images."""

from loramux.app.api.serving.images import Images, ModelInput
from loramux.app.api.tool_parsers.history import fitted
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer


class Chats:
    def __init__(self, images: Images) -> None:
        self._images = images

    async def encode(self, chat: Chat, tokenizer: ModelTokenizer, limit: int) -> ModelInput:
        """As with `ModelTokenizer.encode`, more ids than `limit` may be only a start."""
        self._images.check(chat)

        def encode() -> ModelInput:
            text = tokenizer.render(fitted(chat, tokenizer))
            return self._images.place(chat, tokenizer.encode(text, limit, special_tokens=False), tokenizer, limit)

        return await tokenizer.run(encode, renders=True)
