"""GET / and the console's files. They need no key: the page holds no data, and asks the API like any other client."""

import json
from pathlib import Path

from litestar import Response, get
from litestar.handlers import HTTPRouteHandler

from loramux.app.common.errors import Problem
from loramux.lora.peft.files import CONFIG, HEAD_FILES, MAX_VALUE_HEAD_BYTES, PICKLE, SAFETENSORS, SIDE_FILE

STATIC = Path(__file__).with_name("static")
MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = [
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with no policy allowed, innerHTML and its like throw
    "trusted-types 'none'",
]
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # or an upgrade could leave a browser with modules of two releases
}


def console_routes(opt: dict[str, str]) -> list[HTTPRouteHandler]:
    """Register these after any Router that has POST /: it brings an OPTIONS handler, and Litestar refuses a second."""
    files = {path.name: path.read_bytes() for path in STATIC.iterdir() if path.suffix in MEDIA_TYPES}
    page = files.pop("index.html")
    names = {
        "config": CONFIG,
        "weights": [SAFETENSORS, PICKLE],
        "side": SIDE_FILE.pattern,
        "head": HEAD_FILES,
        "headBytes": MAX_VALUE_HEAD_BYTES,
    }
    files["adapter-files.js"] = f"export default {json.dumps(names)};".encode()  # the page uploads only these

    @get("/", opt=opt, include_in_schema=False)
    async def index() -> Response[bytes]:
        return Response(page, media_type=MEDIA_TYPES[".html"], headers=HEADERS)

    @get("/console/{name:str}", opt=opt, include_in_schema=False)
    async def file(name: str) -> Response[bytes]:
        if name not in files:
            raise Problem("no_such_route", f"The console has no file {name[:100]!r}. Its page is GET /.")
        return Response(files[name], media_type=MEDIA_TYPES[Path(name).suffix], headers=HEADERS)

    return [index, file]
