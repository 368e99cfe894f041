"""Clients of S3, Google Cloud Storage and Azure, for the store, for sources and for the importer."""

import os
import re
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import NamedTuple

from obstore.exceptions import BaseError
from obstore.store import ObjectStore, from_url

from loramux.app.common.errors import Problem

SCHEMES = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}  # and how their environment variables begin
BUCKET_ERRORS = BaseError, OSError, ValueError  # obstore raises built-in errors too


class BucketPath(NamedTuple):
    bucket: str  # with its scheme, as in s3://name
    parts: tuple[str, ...]

    @property
    def key(self) -> str:
        return "/".join(self.parts)

    def __str__(self) -> str:
        return "/".join((self.bucket, *self.parts))


def parse_bucket_url(url: str) -> BucketPath:
    """The key is taken as typed, as the clouds' own tools take it: nothing in it is percent-decoded."""
    scheme, _, rest = url.partition("://")
    name, *parts = rest.rstrip("/").split("/")
    odd = any(part in ("", ".", "..") or "\\" in part or not part.isprintable() for part in parts)
    if scheme not in SCHEMES or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name) or odd:
        raise Problem(
            "invalid_source",
            f"{url!r} is not a place in a bucket. Write s3://, gs:// or az://, the bucket's name, "
            "and a path that has no empty, '.' or '..' part.",
        )
    return BucketPath(f"{scheme}://{name}", tuple(parts))


def connect(bucket: str) -> ObjectStore:
    """Credentials, region and endpoint come from the environment. Gives up in seconds, not obstore's minutes."""
    # Giving any client option makes obstore forget this one from the environment.
    allow_http = os.environ.get(f"{SCHEMES[bucket[:2]]}_ALLOW_HTTP", "").lower() in ("1", "true", "yes", "on")
    return from_url(
        bucket,
        client_options={"allow_http": allow_http, "connect_timeout": "5s", "read_timeout": "30s", "timeout": "1h"},
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
    )


def describe(error: BaseException) -> str:
    return str(error).partition("\n\nDebug source")[0].strip()[:500] or "no answer in time"


async def download(client: ObjectStore, key: str) -> AsyncIterator[bytes]:
    async for chunk in (await client.get_async(key)).stream(1 << 20):
        yield chunk
