"""What the commands that talk to a running server share."""

import os
import re
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO
from urllib.parse import quote

import httpx
import msgspec
import typer
from rich.progress import Progress

from loramux.app.cli.terminal import plain
from loramux.app.common.errors import Problem
from loramux.app.registry.sources.limits import choose_files
from loramux.app.registry.store.ids import parse_reference
from loramux.lora.peft.files import is_whole_model, list_folder

DEFAULT_URL = "http://127.0.0.1:8000"


def _etag(given: str) -> str:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", etag := given.strip('"')):
        raise typer.BadParameter("Give a version, or the ETag that `loramux adapters show` prints, such as 4.1.")
    return etag


Id = Annotated[str, typer.Argument(metavar="ID", help="The adapter's id, such as acme/support.")]
IfMatch = Annotated[
    str | None, typer.Option(parser=_etag, metavar="ETAG", help="Only if this version or ETag is the current one.")
]
Url = Annotated[str, typer.Option("--url", envvar="LORAMUX_URL", help="The server's address.")]
AdminKey = Annotated[
    str | None, typer.Option("--admin-key", envvar="LORAMUX_ADMIN_KEY", help="The server's admin key.")
]
EitherKey = Annotated[
    str | None,
    typer.Option("--api-key", "--admin-key", envvar=["LORAMUX_API_KEY", "LORAMUX_ADMIN_KEY"], help="Either key."),
]


def authorization(key: str | None) -> dict[bytes, bytes]:
    """The header, if there is a key. As on the server, white space around the key is no part of it."""
    token = os.fsencode((key or "").strip())
    if any(byte < 0x20 for byte in token):  # httpx's own refusal would print the key
        raise Problem("unauthorized", "The key has a line break or a control character in it. Copy it again.")
    return {b"Authorization": b"Bearer " + token} if token else {}


@contextmanager
def connect(
    url: str, key: str | None, status: int = 1, report: Callable[[Problem], None] = lambda _: None
) -> Iterator["ServerClient"]:
    """On any failure, it gives that to `report`, and ends the command with a message and the `status`."""
    try:
        headers = authorization(key)
        address = url if "://" in url else f"http://{url}"
        timeout = httpx.Timeout(None, connect=10)
        with httpx.Client(base_url=address, headers=headers, timeout=timeout, verify=trusted()) as http:
            yield ServerClient(http)
        return
    except Problem as problem:
        failure = problem
    except (httpx.TransportError, httpx.InvalidURL) as error:
        failure = Problem("unreachable", f"No answer from {url}: {str(error).rstrip('.')}. {remedy(error, url)}")
    report(failure)
    typer.echo(f"Error: {plain(failure.detail)}", err=True)
    raise typer.Exit(status)


def trusted() -> ssl.SSLContext:
    """The public authorities, or those in SSL_CERT_FILE."""
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise Problem("unreachable", f"SSL_CERT_FILE cannot be read: {error}. Name a file of certificates.") from error


def remedy(error: Exception, url: str) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "Use the host's name in its certificate. To trust a private authority, set SSL_CERT_FILE to its file."
    if "[SSL" in str(error):
        return "If the server has no --tls-cert, use http:// in --url."
    if isinstance(error, httpx.RemoteProtocolError | httpx.ReadError) and not url.startswith("https"):
        return "See the server's log. If it has --tls-cert, use https:// in --url."
    return "Start `loramux serve`, or set --url."


def check(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    try:
        problem = msgspec.json.decode(response.read())
        code, detail = problem["code"], problem["detail"]
    except (ValueError, KeyError, TypeError):
        code = "forbidden" if response.status_code in (401, 403) else "unknown"  # a proxy's page, perhaps
        detail = f"{response.url} answered {response.status_code}: {response.text[:200]}"
    if code == "unauthorized":
        cause = "refuses this key" if "authorization" in response.request.headers else "needs a key"
        detail = f"The server {cause}. Set LORAMUX_ADMIN_KEY or --admin-key; to generate, --api-key is enough."
    raise Problem(code, detail)


def adapter_path(reference: str) -> str:
    parse_reference(reference)  # httpx would resolve a '..' in it
    return f"/admin/adapters/{quote(reference)}"


class ServerClient:
    def __init__(self, http: httpx.Client) -> None:
        self.http = http

    def call(self, method: str, path: str, if_match: str | None = None, **options: Any) -> Any:
        headers = {} if if_match is None else {"If-Match": f'"{if_match}"'}
        response = check(self.http.request(method, path, headers=headers, **options))
        try:
            return response.json() if response.content else None
        except ValueError:
            raise Problem("unknown", f"{response.url} is not a loramux server. Set --url.") from None

    def adapters(self, prefix: str = "", labels: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
        cursor = ""
        while cursor is not None:
            query = {"prefix": prefix, "label": labels, "cursor": cursor, "limit": 1000}
            page = self.call("GET", "/admin/adapters", params=query)
            yield from page["adapters"]
            for id in page.get("damaged", ()):
                typer.echo(f"Warning: {plain(id)} is damaged in the store. `loramux adapters show` says how.", err=True)
            cursor = page["next"]

    def upload(
        self,
        id: str,
        folder: Path,
        pinned: bool | None = None,
        if_match: str | None = None,
        bar: Progress | None = None,
    ) -> Any:
        with ExitStack() as stack:
            files: list[tuple[str, tuple[str, BinaryIO]]] = []
            try:
                for name in choose_files(list_folder(folder)):
                    if is_whole_model(name, (folder / name).stat().st_size):
                        continue
                    file = bar.open(folder / name, "rb", description=name) if bar else (folder / name).open("rb")
                    files.append(("files", (name, stack.enter_context(file))))
            except OSError as error:
                raise Problem("source_unreadable", f"Cannot read {folder}: {error}.") from error
            fields = {} if pinned is None else {"pinned": str(pinned).lower()}
            return self.call("PUT", adapter_path(id), if_match, files=files, data=fields)
