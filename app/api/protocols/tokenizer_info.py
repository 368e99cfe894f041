"""vLLM's GET /tokenizer_info, from which lm-eval learns a model's special tokens and chat template."""

from litestar import Router, get

from loramux.app.api.http.errors import errors_as
from loramux.app.api.protocols.openai.errors import error_body, openai_codes
from loramux.app.api.protocols.openai.models import Named
from loramux.app.api.protocols.tokenize import admitted
from loramux.app.api.serving.service import Service
from loramux.app.tokenizer.templates import by_name

USUAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")  # null where the tokenizer has none


def tokenizer_info_router(service: Service) -> Router:
    @get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> dict[str, str | int | None]:
        """The special tokens and the default chat template of the base model, or of the adapter that `model` names."""
        with openai_codes():
            target = Named(model=model).target(service.settings.served_model_name)
            async with admitted(service, target) as (tokenizer, _):
                return {
                    **dict.fromkeys(USUAL_TOKENS),
                    **tokenizer.settings.special_tokens,
                    "chat_template": by_name(tokenizer.chat_template).get("default"),
                    "model_max_length": service.max_context,
                    "truncation_side": tokenizer.settings.truncation_side,
                }

    return Router("/", route_handlers=[tokenizer_info], opt=errors_as(error_body))
