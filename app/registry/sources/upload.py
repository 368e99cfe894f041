"""A multipart upload as a source, streamed to disk in bounded memory."""

from collections.abc import AsyncIterable, AsyncIterator
from pathlib import PurePosixPath

from multipart import MultipartError, MultipartSegment, PushMultipartParser

from loramux.app.common.errors import Problem
from loramux.app.registry.sources.limits import choose_files, too_large, within_limits
from loramux.app.registry.store.staging import StagedUpload

MAX_FILES = 256
FRAMING = 1 << 20  # what boundaries and headers may add to the files


def _malformed(detail: str) -> Problem:
    return Problem("invalid_upload", detail)


async def receive_upload(
    body: AsyncIterable[bytes], boundary: str, staged: StagedUpload, max_bytes: int
) -> bool | None:
    """Fill the staged upload from the parts named `files`, and return the `pinned` field, if one was sent.

    Files are saved under numbers. A name from the sender becomes a path only if it is one that PEFT writes.
    """
    events = _events(body, boundary, max_bytes)

    async def content() -> AsyncIterator[bytes | bytearray]:
        while isinstance(chunk := await anext(events, None), bytes | bytearray):
            yield chunk

    saved: dict[PurePosixPath, str] = {}
    pinned = None
    async for part in events:
        assert isinstance(part, MultipartSegment)
        if part.name == "pinned":
            pinned = await _read_flag(content())
        elif part.name != "files":
            raise _malformed(f"Unknown part {part.name!r}. Name each file's part 'files'.")
        elif (path := _check_name(part.filename)) in saved:
            raise _malformed(f"{part.filename!r} was sent twice. Send one adapter's files.")
        elif len(saved) == MAX_FILES:
            raise Problem("adapter_too_large", f"An upload may have {MAX_FILES} files. Send only the adapter's.")
        else:
            saved[path] = str(len(saved))
            await staged.write(saved[path], content())
    # A browser sends a whole folder, with its own name in front of each file's.
    depth = min((len(path.parts) for path in saved), default=1) - 1
    if len({path.parts[:depth] for path in saved}) > 1:
        raise _malformed("The files are from several folders. Send one adapter's files.")
    inner = {"/".join(path.parts[depth:]): number for path, number in saved.items()}
    chosen = choose_files({*inner, *(path.parts[depth] for path in saved)})
    sizes = {name: staged.files[inner[name]].size for name in chosen if name in inner}
    await staged.keep({inner[name]: name for name in within_limits(sizes, max_bytes)})
    return pinned


async def _events(
    body: AsyncIterable[bytes], boundary: str, max_bytes: int
) -> AsyncIterator[MultipartSegment | bytes | bytearray | None]:
    received = 0
    try:
        with PushMultipartParser(boundary, max_segment_count=2 * MAX_FILES) as parser:
            async for chunk in body:
                if (received := received + len(chunk)) > max_bytes + FRAMING:
                    raise too_large(max_bytes)
                for event in parser.parse(chunk) if chunk else ():
                    yield event
    except MultipartError as error:
        raise _malformed(f"The multipart body is malformed: {error}. Send it as `curl -F files=@FILE` does.") from error


def _check_name(name: str | None) -> PurePosixPath:
    path = PurePosixPath(name or "")
    if not path.parts or path.is_absolute() or ".." in path.parts or "\\" in str(path) or not str(path).isprintable():
        raise _malformed(f"{name!r} is not a name within the adapter's folder. Send names like adapter_config.json.")
    return path


async def _read_flag(chunks: AsyncIterator[bytes | bytearray]) -> bool:
    text = b""
    async for chunk in chunks:
        if len(text := text + chunk) > len("false"):
            break
    if text.lower() not in (b"true", b"false"):
        raise _malformed("The part 'pinned' must be true or false.")
    return text.lower() == b"true"
