"""A store belongs to one base model: the first that opens it, or the one that adopts it."""

import asyncio
import secrets
from typing import Any

import msgspec

from loramux.app.common.errors import Problem
from loramux.app.registry.store.base_samples import KnownBase, Samples, first_difference
from loramux.app.registry.store.objects import Objects
from loramux.app.registry.store.records import FORMAT, MARKER, Base, Marker, seal, unseal

SAMPLES = "base.json"
SHAPE = "its shape or its embedding"


async def read_marker(objects: Objects) -> Marker | None:
    place, data = objects.location, await objects.read(MARKER)
    if data is None:
        return None
    try:
        found = msgspec.json.decode(data, type=dict[str, Any]).get("format")
        if isinstance(found, int) and not 1 <= found <= FORMAT:
            detail = f"The store at {place} has format {found}, and this loramux reads up to {FORMAT}. Upgrade it."
            raise Problem("store_format", detail)
        marker = msgspec.json.decode(data, type=Marker)
    except ValueError as error:
        detail = f"{place}/{MARKER} is not a loramux store's ({error}). Name another --store."
        raise Problem("store_format", detail) from error
    if marker.unfinished:
        raise Problem("store_format", f"{place} is a backup that was not finished. Name another --store.")
    return marker


async def raise_format(objects: Objects, format: int) -> None:
    """Call before writing an entry of this format, so that servers which would misread it no longer start."""
    if (marker := await read_marker(objects)) is None:
        raise Problem("store_unreachable", f"{objects.location}/{MARKER} has gone. Restore it, and repeat.")
    if marker.format < format:
        await objects.replace(MARKER, msgspec.json.encode(msgspec.structs.replace(marker, format=format)))


async def claim_store(objects: Objects, base: Base, samples: Samples) -> str:
    """Claim an empty store for this base, or check that it is this base's. Returns the store's uid."""
    while (marker := await read_marker(objects)) is None:
        await _compare_samples(objects, base, samples, "another model")  # its marker may have been lost
        mine = msgspec.json.encode(Marker(1, secrets.token_hex(8), base))
        if not await objects.create(MARKER, mine):
            await asyncio.sleep(0.1)  # another replica is making it
        elif await objects.create(MARKER, mine):
            await objects.remove(MARKER)
            detail = f"The server of {objects.location} ignores put-if-absent, so it could lose versions. Upgrade it."
            raise Problem("store_unfit", detail)
    if marker.base.fingerprint != base.fingerprint:
        raise _of_another(objects, base, repr(marker.base.name), SHAPE)
    while not await _compare_samples(objects, base, samples, repr(marker.base.name)):
        await objects.create(SAMPLES, seal(KnownBase([samples])))
    return marker.uid


async def adopt_store(objects: Objects, marker: Marker, base: Base, samples: Samples) -> None:
    """Hand the store to another base. If this is cut short, repeating it finishes it."""
    await objects.replace(SAMPLES, seal(KnownBase([samples])))
    await objects.replace(MARKER, msgspec.json.encode(Marker(marker.format, marker.uid, base)))


async def add_checkpoint(objects: Objects, marker: Marker, base: Base, samples: Samples) -> None:
    """Take one more checkpoint for the store's base, on the operator's word."""
    if marker.base.fingerprint != base.fingerprint:
        raise _of_another(objects, base, repr(marker.base.name), SHAPE)
    known = await _known_checkpoints(objects, base)
    await objects.replace(SAMPLES, seal(KnownBase([*(each for each in known if each != samples), samples])))


async def _known_checkpoints(objects: Objects, base: Base) -> list[Samples]:
    try:
        return [] if (data := await objects.read(SAMPLES)) is None else unseal(data, KnownBase).checkpoints
    except ValueError as error:
        remedy = f"If {base.name!r} is its base, `{_adopt_command(objects, base)}` writes it again."
        raise Problem("store_format", f"{objects.location}/{SAMPLES} is damaged: {error}. {remedy}") from error


async def _compare_samples(objects: Objects, base: Base, samples: Samples, owner: str) -> bool:
    """Returns whether the store has any to compare them with."""
    known = await _known_checkpoints(objects, base)
    differences = [tensor for each in known if (tensor := first_difference(each, samples))]
    if known and len(differences) == len(known):
        problem = _of_another(objects, base, owner, differences[0])
        if samples.quantized or any(each.quantized for each in known):
            hint = "A calibrated quantization, such as GPTQ's or AWQ's, looks the same. If it is one, add `--also`."
            raise Problem(problem.code, f"{problem.detail} {hint}")
        raise problem
    return bool(known)


def _adopt_command(objects: Objects, base: Base) -> str:
    return f"loramux store adopt {base.name} --store {objects.location}"


def _of_another(objects: Objects, base: Base, owner: str, difference: str) -> Problem:
    return Problem(
        "store_of_another_base",
        f"The store at {objects.location} holds adapters for another base model: {owner}, from which {base.name!r} "
        f"differs in {difference}. Serve that model, or name another --store. To serve these adapters on this model, "
        f"which changes their answers, run `{_adopt_command(objects, base)}`.",
    )
