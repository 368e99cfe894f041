"""What pauses and sleeps leave a replica in, and the calls that bring another one there."""

from contextlib import suppress
from typing import NamedTuple
from urllib.parse import parse_qs, urlencode

import msgspec

from loramux.app.api.protocols.control import PAUSES, RESUMES
from loramux.app.api.protocols.sleep import MemoryOccupationBody, parts_of
from loramux.app.common.errors import Problem
from loramux.app.common.messages import MEMORY_PARTS, MemoryPart

VLLM_SLEEPS = {"/sleep", "/wake_up"}
CHANGES = PAUSES | RESUMES | VLLM_SLEEPS | {"/release_memory_occupation", "/resume_memory_occupation"}


class ControlState(NamedTuple):
    paused: bool = False
    released: frozenset[MemoryPart] = frozenset()

    def after(self, path: str, query: bytes, body: bytes) -> "ControlState":
        """The state after a call to one of CHANGES. One that cannot be read is refused by the replicas."""
        if path in PAUSES | RESUMES:
            return self._replace(paused=path in PAUSES)
        with suppress(Problem, ValueError, msgspec.DecodeError):
            given = parse_qs(query.decode())
            if path in VLLM_SLEEPS:
                parts = parts_of(given.get("tags"))
            else:
                parts = parts_of(msgspec.json.decode(body.strip() or b"{}", type=MemoryOccupationBody).tags)
            if path == "/sleep":
                return ControlState(True, self.released | parts if float(given.get("level", "1")[0]) else self.released)
            if path == "/release_memory_occupation":
                return self._replace(released=self.released | parts)
            left = self.released - parts
            return ControlState(self.paused and (bool(left) or path != "/wake_up"), left)
        return self

    def calls_from(self, other: "ControlState | None") -> list[tuple[str, str]]:
        """The paths and queries that lead here from `other`, or from any state. They keep the open requests."""
        calls = []
        if self.released:
            calls.append(("/sleep", urlencode({"mode": "keep", "tags": sorted(self.released)}, doseq=True)))
        if lacking := set(other.released if other else MEMORY_PARTS) - self.released:
            calls.append(("/wake_up", urlencode({"tags": sorted(lacking)}, doseq=True)))
        return [*calls, ("/pause", "mode=keep&clear_cache=false") if self.paused else ("/resume", "")]
