"""A request's priority. As in vLLM it is a 32-bit integer, and the lower number runs sooner."""

from typing import Annotated

from msgspec import Meta

HIGHEST = -(2**31)
NORMAL = 0  # a request with a larger number has a low priority: it waits as long as it takes, and holds less meanwhile
BACKGROUND = 2**31 - 1  # the lowest, at which `loramux batch` runs. It takes only a small part of others' steps
LOW_SHARE = 4  # low priorities may take one part in so many of --max-queue and of --max-buffered-bytes

Priority = Annotated[int, Meta(ge=HIGHEST, le=BACKGROUND)]
PRIORITY_HEADER = "x-vllm-priority"  # on any route, and in place of the body's `priority`
