"""The `response_format` that OpenAI, TGI and LoRAX each spell differently."""

from typing import Any, Literal

from msgspec import Struct

from loramux.app.api.protocols.shared.fields import Ignored, json_object
from loramux.app.api.tool_parsers.grammar import Constraint
from loramux.app.common.errors import invalid
from loramux.app.common.settings import Settings

Schema = dict[str, Any] | str


class NamedSchema(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: Ignored = None
    description: Ignored = None
    strict: Ignored = None  # it always is


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # LoRAX's
    value: Schema | None = None  # TGI's, which huggingface_hub sends in place of `json_schema`

    def constraint(self, field: str, settings: Settings) -> Constraint:
        wrapped = self.json_schema.schema if self.json_schema else None
        given = [value for value in (wrapped, self.schema, self.value) if value is not None]
        if not given and self.type in ("text", "json_object"):
            return Constraint({"type": "object"} if self.type == "json_object" else None)
        if len(given) != 1 or self.type == "text":
            wanted = "no schema" if self.type == "text" else "exactly one of `json_schema`, `schema` and `value`"
            raise invalid(f"`{field}` of type {self.type!r} takes {wanted}.")
        value = given[0]
        if self.type == "regex":
            if not isinstance(value, str):
                raise invalid(f"`{field}` of type 'regex' takes a string as its `value`.")
            return Constraint(regex=value)
        schema = json_object(value, f"{field}.value", settings)
        if self.type == "json_schema" and self.value is not None:  # TGI wraps it as OpenAI does
            if not isinstance(schema.get("schema"), dict):
                raise invalid(f"`{field}.value` of type 'json_schema' takes {{\"schema\": {{…}}}}.")
            schema = schema["schema"]
        return Constraint(schema)
