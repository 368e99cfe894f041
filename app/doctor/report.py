"""What the doctor found, as text that can be pasted into a bug or as JSON."""

import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

Health = Literal["ok", "warning", "failed", "skipped"]
KERNELS = "Kernels"
SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|HEADERS", re.IGNORECASE)
SHORTEST_SECRET = 6  # a shorter value, such as "false", would be hidden wherever that word stands
LONGEST_DETAIL = 2000


class Diagnosis(Struct, frozen=True):
    """One thing that was looked at."""

    section: str
    name: str
    status: Health
    detail: str = ""
    seconds: float | None = None  # for a kernel's check, with its compilation


class DoctorReport(Struct, frozen=True):
    """All of them. It is `ok` unless one has failed."""

    ok: bool
    gpu: bool  # whether the driver shows one
    checks: list[Diagnosis]


def make_report(found: Iterable[Diagnosis], gpu: bool) -> DoctorReport:
    checks = [replace(each, detail=_shortened(redacted(each.detail))) for each in found]
    return DoctorReport(all(each.status != "failed" for each in checks), gpu, checks)


def redacted(text: str) -> str:
    """Nothing is asked that is secret, but an error's text may quote anything."""
    secrets = {value.strip() for name, value in os.environ.items() if SECRET_NAME.search(name)}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= SHORTEST_SECRET else text
    text = re.sub(r"(?<=://)[^/\s]+@", "***@", text)
    home = os.path.expanduser("~")
    return re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", text) if Path(home).name else text


def _shortened(text: str) -> str:
    half = LONGEST_DETAIL // 2
    return text if len(text) <= LONGEST_DETAIL else f"{text[:half]}\n...\n{text[-half:]}"


def lines_of(report: DoctorReport) -> Iterator[str]:
    for section, members in groupby(report.checks, lambda each: each.section):
        yield section
        for each in _summed(list(members)) if section == KERNELS else members:
            first, *rest = each.detail.splitlines() or [""]
            yield f"  {'FAILED' if each.status == 'failed' else each.status:<8} {each.name:<18} {first}".rstrip()
            yield from textwrap.indent("\n".join(rest), " " * 13).splitlines()
    failed = sum(each.status == "failed" for each in report.checks)
    ran = any(each.seconds is not None for each in report.checks)
    verdict = f"{failed} of {len(report.checks)} checks failed." if failed else "Nothing failed."
    yield ""
    yield verdict + ("" if report.gpu else " There is no GPU here.") + ("" if ran else " No kernel was run.")


def _summed(kernels: list[Diagnosis]) -> Iterator[Diagnosis]:
    """One line for those of a family that passed. A name's family stands before its colon."""
    passed = Counter(each.name.partition(":")[0] for each in kernels if each.status == "ok")
    yield from (Diagnosis(KERNELS, family, "ok", f"{count} passed") for family, count in passed.items())
    yield from (each for each in kernels if each.status != "ok")
