"""The requests, which are `inputs` and `parameters`."""

from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from loramux.app.api.limits import check_echo
from loramux.app.api.protocols.shared.fields import UNTIL_FULL, Ignored, Unsupported, options_of, refuse_unsupported
from loramux.app.api.protocols.shared.response_format import ResponseFormat
from loramux.app.api.protocols.shared.target import Target, target_of
from loramux.app.api.serving import request as fields
from loramux.app.api.serving.pooling import PoolingParams
from loramux.app.api.serving.request import GenerationRequest, Options
from loramux.app.api.serving.truncation import Truncation
from loramux.app.api.tool_parsers.grammar import Constraint
from loramux.app.common.errors import invalid, not_supported
from loramux.app.common.settings import Settings

OWN_FIELDS = {"inputs", "parameters"}
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Inputs = Annotated[str, Meta(min_length=1)]


class AdapterParameters(Struct, forbid_unknown_fields=True):
    TARGET_FIELDS: ClassVar = ("adapter_id",)

    adapter_id: str | None = None
    adapter_source: Ignored = None  # an id is looked up in the store, and then under --adapter-fallback
    api_token: Ignored = None
    merged_adapters: Unsupported = None

    def target(self, base: str) -> Target:
        return target_of(None if self.adapter_id in ("", base, "__base_model__") else self.adapter_id)

    def adapters(self, base: str) -> list[tuple[str, float]]:
        if self.merged_adapters is not None:
            raise not_supported(
                "`merged_adapters` is not supported: LoRAX merges the A and the B matrices apart, which no mix here "
                "does. For the weighted sum of the updates, send `prompt` and `adapters` to POST /generate. For "
                "another merge, make it with PEFT's `add_weighted_adapter` and register the result."
            )
        return self.target(base)["adapters"]


class Parameters(AdapterParameters):
    max_new_tokens: Positive | None = None
    do_sample: bool | None = None
    temperature: fields.Temperature | None = None
    top_k: fields.Count | None = None
    top_p: fields.TopP | None = None
    repetition_penalty: fields.RepetitionPenalty | None = None
    seed: fields.Seed | None = None
    best_of: Positive | None = None
    stop: list[fields.Stop] | None = None
    ignore_eos_token: bool | None = None
    truncate: Positive | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: fields.Count | None = None  # TGI's
    grammar: ResponseFormat | None = None
    return_k_alternatives: fields.Count | None = None  # LoRAX's
    response_format: ResponseFormat | None = None
    frequency_penalty: Unsupported = 0
    presence_penalty: Unsupported = 0
    apply_chat_template: Unsupported = False
    typical_p: Unsupported = 1
    watermark: Unsupported = False

    @property
    def temperature_used(self) -> float:
        """Decoding is greedy unless something asks for sampling."""
        samples = self.do_sample or self.temperature not in (None, 1) or self.top_k or self.top_p not in (None, 1)
        return (1.0 if self.temperature is None else self.temperature) if samples else 0.0

    def constraint(self, settings: Settings) -> Constraint:
        if self.grammar and self.response_format:
            raise invalid("Give `grammar` or `response_format`, not both.")
        format = self.grammar or self.response_format
        return format.constraint("grammar" if self.grammar else "response_format", settings) if format else Constraint()


class TGIInput(Struct, forbid_unknown_fields=True):
    TARGET_FIELDS: ClassVar = ("parameters",)

    inputs: Inputs
    parameters: AdapterParameters | None = None

    def target(self, base: str) -> Target:
        return (self.parameters or AdapterParameters()).target(base)


class TGIBody(TGIInput):
    parameters: Parameters | None = None
    stream: bool | None = None


class EmbedBody(TGIInput):
    stream: Unsupported = False


def translate(body: TGIBody, stream: bool, settings: Settings) -> GenerationRequest:
    given = body.parameters or Parameters()
    adapters = given.adapters(settings.served_model_name)
    if given.frequency_penalty or given.presence_penalty:
        raise not_supported(
            "`frequency_penalty` and `presence_penalty` are not supported here: TGI and LoRAX count the prompt too, "
            "and divide frequencies by the length. Remove them, or use /v1/completions for OpenAI's meaning."
        )
    refuse_unsupported(given, "parameters.")
    several = (given.best_of or 1) > 1
    if stream and (several or given.decoder_input_details):
        raise invalid("A stream takes neither `best_of` nor `decoder_input_details`. Ask for the whole reply.")
    if several and not given.temperature_used:
        raise invalid("`best_of` needs sampling. Set `do_sample`.")
    if given.return_full_text:
        check_echo(body.inputs, given.best_of, settings)
    constraint = given.constraint(settings)
    scored = bool(stream or several or given.details or given.decoder_input_details)
    options = options_of(
        given,
        temperature=given.temperature_used,
        n=given.best_of,
        ignore_eos=given.ignore_eos_token,
        json_schema=constraint.json_schema,
        regex=constraint.regex,
        logprobs=scored,
        prompt_logprobs=given.decoder_input_details,
        top_logprobs=max(given.top_n_tokens or 0, given.return_k_alternatives or 0) if scored else None,
    )
    return GenerationRequest(
        input=body.inputs,
        truncation=Truncation(given.truncate, "left") if given.truncate else None,
        adapters=adapters,
        options=options,
        default_new_tokens=UNTIL_FULL,
        model_defaults=False,
    )


def translate_embed(body: EmbedBody, settings: Settings) -> GenerationRequest:
    refuse_unsupported(body)
    adapters = (body.parameters or AdapterParameters()).adapters(settings.served_model_name)
    return GenerationRequest(input=body.inputs, adapters=adapters, options=Options(), pooling=PoolingParams())
