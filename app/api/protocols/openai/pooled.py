"""The fields that embeddings share with vLLM's routes for scores, and their translation."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from loramux.app.api.limits import check_limit, check_total
from loramux.app.api.protocols.openai.models import Named
from loramux.app.api.protocols.shared.conversation import Message, Messages, image_urls, template_messages
from loramux.app.api.protocols.shared.fields import Prompts, Salt, Unsupported, batch, own_id, refuse_unsupported
from loramux.app.api.serving.pooling import PoolingParams
from loramux.app.api.serving.request import Chat, GenerationRequest, Options, Priority
from loramux.app.common.errors import invalid
from loramux.app.common.settings import Settings

MAX_REPEATED = 2**24  # bytes: a query of 16 KiB for each of 1,024 documents


class PooledFields(Named, kw_only=True):
    """A body that asks for something of each input's hidden states."""

    prompt_name: str | None = None  # of a prompt that sentence-transformers saved

    # vLLM's and SGLang's
    use_activation: bool | None = None  # for an embedding, its later name for `normalize`
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: Salt | None = None
    priority: Priority | None = None
    request_id: Any = None
    rid: Any = None
    padding: Unsupported = "do_not_pad"
    chat_template: Unsupported = None
    mm_processor_kwargs: Unsupported = None

    def check_repeated(self, inputs: int, *shared: object) -> None:
        """The template's variables and what else is `shared` are rendered and tokenized again for each input."""
        size = len(msgspec.json.encode([self.chat_template_kwargs, *shared]))
        check_total(size * (inputs - 1), "bytes of query and variables, counted once for each input", MAX_REPEATED)

    def request(self, input: str | list[int] | Chat, settings: Settings, **pooling: Any) -> GenerationRequest:
        """`pooling` has the fields of `PoolingParams` that the body's own do not give."""
        refuse_unsupported(self)
        pooling.setdefault("use_activation", self.use_activation)
        return GenerationRequest(
            input=input,
            **self.target(settings.served_model_name),
            id=own_id(self.request_id, self.rid),
            options=Options(cache_salt=self.cache_salt, priority=self.priority),
            add_special_tokens=self.add_special_tokens is not False,
            pooling=PoolingParams(
                prompt_name=self.prompt_name,
                max_tokens=self.truncate_prompt_tokens,
                truncation_side=self.truncation_side,
                **pooling,
            ),
        )


class PooledInputs(PooledFields, kw_only=True):
    """Give `input` or `messages`. Either may be a list of several."""

    input: Prompts | None = None
    messages: Annotated[list[Message | Messages], Meta(min_length=1)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def inputs(self, settings: Settings, paired: bool = False) -> list[str | list[int] | Chat]:
        """If each is `paired` with a query, a template may join the two."""
        if self.input is not None and self.messages is None:
            if self.add_generation_prompt or self.continue_final_message:
                raise invalid("`add_generation_prompt` and `continue_final_message` are for `messages`. Remove them.")
            if self.chat_template_kwargs and not paired:
                raise invalid("`chat_template_kwargs` is for `messages`. Send those in place of `input`, or remove it.")
            return [*batch(self.input, "input", settings)]
        if self.input is not None or self.messages is None:
            raise invalid("Give exactly one of `input` and `messages`.")
        if self.add_special_tokens:
            raise invalid("The chat template writes the special tokens of `messages`. Remove `add_special_tokens`.")
        single = [each for each in self.messages if isinstance(each, Message)]
        several = [each for each in self.messages if isinstance(each, list)]
        if single and several:
            raise invalid("`messages` mixes messages and lists. Send one conversation, or a list of conversations.")
        check_limit(len(several), "conversations", settings, "max_choices")
        self.check_repeated(len(several))
        return [self._chat(messages, settings) for messages in several or [single]]

    def _chat(self, messages: list[Message], settings: Settings) -> Chat:
        return Chat(
            template_messages(messages, settings),
            template_kwargs=self.chat_template_kwargs or {},
            add_generation_prompt=bool(self.add_generation_prompt),
            continue_final_message=bool(self.continue_final_message),
            images=image_urls(messages),
        )
