"""`loramux generate`: ask a running server for a completion."""

import json
import sys
from typing import Annotated, Any

import typer

from loramux.app.cli.client import DEFAULT_URL, EitherKey, Url, check, connect
from loramux.app.cli.terminal import AsJson, print_json
from loramux.app.common.errors import Problem
from loramux.base_model.utf8 import decode_utf8


def read_prompt(argument: str) -> str:
    """Standard input reads alike with or without a byte-order mark, and with either kind of line end."""
    try:
        if argument != "-":
            return argument.encode().decode()
        return decode_utf8(sys.stdin.buffer.read()).replace("\r\n", "\n")
    except UnicodeError:
        raise typer.BadParameter("It is not UTF-8 text. Convert it, as with iconv.", param_hint="PROMPT") from None


def generate(
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.")],
    adapter: Annotated[str | None, typer.Option("--adapter", "-a", help="ID or ID@VERSION. Default: the base.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send it as a user's message, through the template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message. Implies --chat.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option("--max-new-tokens", "-n")] = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, typer.Option(help="End at this text. Repeatable.")] = None,
    url: Url = DEFAULT_URL,
    api_key: EitherKey = None,
    as_json: AsJson = False,
) -> None:
    """Generate text on a running server, printing it as it comes."""
    text = read_prompt(prompt)
    fields: dict[str, Any] = {
        "adapter_id": adapter,
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "seed": seed,
        "stop": stop or None,
        "stream": not as_json,
    }
    if chat or system is not None:
        messages = ("system", system), ("user", text)
        fields["messages"] = [{"role": role, "content": content} for role, content in messages if content is not None]
    else:
        fields["prompt"] = text
    body = json.dumps({name: value for name, value in fields.items() if value is not None})
    headers = {"Content-Type": "application/json"}
    with (
        connect(url, api_key) as client,
        client.http.stream("POST", "/generate", content=body, headers=headers) as reply,
    ):
        check(reply)
        if as_json:
            print_json(json.loads(reply.read()))
            return
        pending, encoding = b"", sys.stdout.encoding
        try:
            for chunk in reply.iter_bytes():  # not iter_lines, which also splits at U+2028 within the text
                *lines, pending = (pending + chunk).split(b"\n")
                for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if data == b"[DONE]":
                        return
                    event = json.loads(data)
                    if error := event.get("error"):
                        raise Problem("stream_failed", error["detail"])
                    print(event["text"].encode(encoding, "replace").decode(encoding), end="", flush=True)
        finally:
            print()
        raise Problem("stream_failed", "The server closed the stream before its end. See its log.")
