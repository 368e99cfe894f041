"""A store belongs to one base model: the first that opens it, or the one that adopts it."""

import asyncio
import secrets
from typing import Any, get_args

import msgspec

from loramux.app.common.errors import Problem
from loramux.app.registry.store.base_samples import Form, Samples, first_difference
from loramux.app.registry.store.objects import Objects
from loramux.app.registry.store.records import FORMAT, MARKER, Base, Marker, seal, unseal

SAMPLE_KEYS = {form: f"base.{form}.json" for form in get_args(Form)}


async def read_marker(objects: Objects) -> Marker | None:
    place, data = objects.location, await objects.read(MARKER)
    if data is None:
        return None
    try:
        found = msgspec.json.decode(data, type=dict[str, Any]).get("format")
        if isinstance(found, int) and found != FORMAT:
            detail = f"The store at {place} has format {found}, and this loramux reads {FORMAT}. Upgrade loramux."
            raise Problem("store_format", detail)
        marker = msgspec.json.decode(data, type=Marker)
    except ValueError as error:
        detail = f"{place}/{MARKER} is not a loramux store's ({error}). Name another --store."
        raise Problem("store_format", detail) from error
    if marker.unfinished:
        raise Problem("store_format", f"{place} is a backup that was not finished. Name another --store.")
    return marker


async def claim_store(objects: Objects, base: Base, samples: Samples) -> str:
    """Claim an empty store for this base, or check that it is this base's. Returns the store's uid."""
    while (marker := await read_marker(objects)) is None:
        await _compare_samples(objects, base, samples, "another model")  # its marker may have been lost
        mine = msgspec.json.encode(Marker(FORMAT, secrets.token_hex(8), base))
        if not await objects.create(MARKER, mine):
            await asyncio.sleep(0.1)  # another replica is making it
        elif await objects.create(MARKER, mine):
            await objects.remove(MARKER)
            detail = f"The server of {objects.location} ignores put-if-absent, so it could lose versions. Upgrade it."
            raise Problem("store_unfit", detail)
    if marker.base.fingerprint != base.fingerprint:
        raise _of_another(objects, base, repr(marker.base.name), "its shape or its embedding")
    while samples.form not in await _compare_samples(objects, base, samples, repr(marker.base.name)):
        await objects.create(SAMPLE_KEYS[samples.form], seal(samples))
    return marker.uid


async def adopt_store(objects: Objects, marker: Marker, base: Base, samples: Samples) -> None:
    """Hand the store to another base. If this is cut short, repeating it finishes it."""
    await objects.replace(SAMPLE_KEYS[samples.form], seal(samples))
    for form in SAMPLE_KEYS.keys() - {samples.form}:
        await objects.remove(SAMPLE_KEYS[form])
    await objects.replace(MARKER, msgspec.json.encode(Marker(FORMAT, marker.uid, base)))


async def _compare_samples(objects: Objects, base: Base, samples: Samples, owner: str) -> set[Form]:
    """Returns the forms in which the store has seen its base."""
    seen = set()
    for form, key in SAMPLE_KEYS.items():
        if (data := await objects.read(key)) is None:
            continue
        try:
            known = unseal(data, Samples)
        except ValueError as error:
            remedy = f"If {base.name!r} is its base, `{_adopt_command(objects, base)}` writes it again."
            raise Problem("store_format", f"{objects.location}/{key} is damaged: {error}. {remedy}") from error
        if tensor := first_difference(known, samples):
            raise _of_another(objects, base, owner, tensor)
        seen.add(form)
    return seen


def _adopt_command(objects: Objects, base: Base) -> str:
    return f"loramux store adopt {base.name} --store {objects.location}"


def _of_another(objects: Objects, base: Base, owner: str, difference: str) -> Problem:
    return Problem(
        "store_of_another_base",
        f"The store at {objects.location} holds adapters for another base model: {owner}, from which {base.name!r} "
        f"differs in {difference}. Serve that model, or name another --store. To serve these adapters on this model, "
        f"which changes their answers, run `{_adopt_command(objects, base)}`.",
    )
