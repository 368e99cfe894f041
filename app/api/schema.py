"""GET /schema. Routes read their own bodies, to bound them, so Litestar has to be told what those are."""

from typing import Any

import msgspec
from litestar import Request
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin

from loramux.app.api.admin import PutAdapter
from loramux.app.api.native import GenerateBody, GenerateReply
from loramux.app.api.problems import ProblemDetails
from loramux.app.api.sglang import LoadBody, SGLangBody, UnloadBody

API_VERSION = "1"
BODIES = {
    ("/generate", "post"): (GenerateBody, SGLangBody),
    ("/load_lora_adapter", "post"): (LoadBody,),
    ("/unload_lora_adapter", "post"): (UnloadBody,),
    ("/admin/adapters/{id}", "put"): (PutAdapter,),
}
UPLOAD = {
    "type": "object",
    "properties": {"files": {"type": "array", "items": {"contentMediaType": "application/octet-stream"}}},
}


class CompletedSchema(JsonRenderPlugin):
    def render(self, request: Request[Any, Any, Any], openapi_schema: dict[str, Any]) -> bytes:
        def content(media_type: str, *types: Any) -> dict[str, Any]:
            schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
            openapi_schema["components"]["schemas"].update(components)
            return {media_type: {"schema": {"anyOf": schemas} if len(schemas) > 1 else schemas[0]}}

        paths = openapi_schema["paths"]
        for (path, method), types in BODIES.items():
            paths[path][method]["requestBody"] = {"required": True, "content": content("application/json", *types)}
        paths["/admin/adapters/{id}"]["put"]["requestBody"]["content"]["multipart/form-data"] = {"schema": UPLOAD}
        paths["/generate"]["post"]["responses"]["200"] = {
            "description": "One reply, a list of them if `n` is above 1, or events if `stream` is set.",
            "content": content("application/json", GenerateReply, list[GenerateReply]) | {"text/event-stream": {}},
        }
        problem = {"description": "Problem details.", "content": content("application/problem+json", ProblemDetails)}
        for operations in paths.values():
            for operation in operations.values():
                operation["responses"].pop("400", None)  # Litestar's own shape, which is never sent
                operation["responses"]["default"] = problem
        openapi_schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        openapi_schema["security"] = [{"key": []}, {}]
        return msgspec.json.encode(openapi_schema)


def openapi_config() -> OpenAPIConfig:
    return OpenAPIConfig("loramux", API_VERSION, use_handler_docstrings=True, render_plugins=[CompletedSchema()])
