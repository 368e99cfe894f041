"""The --keys file. No message quotes a value from it, as a key could stand in any place."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from loramux.app.common.buckets import parse_bucket_url
from loramux.app.common.errors import Problem
from loramux.app.common.priority import HIGHEST, NORMAL, Priority
from loramux.base_model.utf8 import decode_utf8

MAX_FILE = 16 << 20
SHORTEST = 12
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
NAME_RULE = "up to 64 letters, digits, '.', '_' and '-'"
PREFIX = re.compile(r"([A-Za-z0-9][A-Za-z0-9._:-]*/)*([A-Za-z0-9][A-Za-z0-9._:-]*[._:-])?")
EXAMPLE = 'Each key is a table: [acme], then key = "…" and prefixes = ["acme/"].'
Limit = Annotated[int, Meta(ge=1, le=2**53)]


class KeysRejected(Exception):
    """The message names the cause and the remedy."""


class Key(Struct, frozen=True, kw_only=True):
    key: str
    role: Literal["generate", "admin", "metrics"] = "generate"
    prefixes: tuple[str, ...] | None = None
    roots: tuple[str, ...] | None = None
    pin: bool | None = None
    tenant: str | None = None
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    max_sequences: Limit | None = None
    max_store_bytes: Limit | None = None
    highest_priority: Priority = NORMAL

    def __repr__(self) -> str:
        return f"Key(role={self.role!r})"


def read_keys(path: str | None, admin_key: str | None, api_key: str | None) -> dict[str, Key]:
    """Every key of the server, by name. Those of the flags see all adapters, and are one tenant."""
    keys: dict[str, Key] = {}
    # A key that came from a file often ends in a newline, which no header can carry.
    if admin_key:
        keys["admin"] = Key(key=admin_key.strip(), role="admin", prefixes=("",), tenant="", highest_priority=HIGHEST)
    if api_key and not (admin_key and admin_key.strip() == api_key.strip()):
        highest = NORMAL if path else HIGHEST  # without a file, there is no other tenant to get ahead of
        keys["api"] = Key(key=api_key.strip(), prefixes=("",), tenant="", highest_priority=highest)
    owners = {key.key: f"--{name}-key" for name, key in keys.items()}
    for number, (name, table) in enumerate(read_tables(Path(path)).items() if path else (), 1):
        if not isinstance(table, dict) or "key" not in table:
            raise KeysRejected(f"{path}: entry {number} is not a table with a `key`. {EXAMPLE}")
        if not NAME.fullmatch(name) or name == table["key"]:
            raise KeysRejected(f"{path}: rename table {number}. Names are logged, and are {NAME_RULE}.")
        try:
            key = check_key(table)
            if name in keys:
                raise KeysRejected(f"--{name}-key has this name. Rename the table.")
            if key.key in owners:
                raise KeysRejected(f"its key is also that of {owners[key.key]}. Give each its own.")
        except KeysRejected as error:
            raise KeysRejected(f"{path}: in [{name}], {error}") from None
        keys[name], owners[key.key] = key, f"[{name}]"
    return keys


def has_admin(keys: dict[str, Key]) -> bool:
    return any(key.role == "admin" for key in keys.values())


def read_tables(path: Path) -> dict[str, object]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE + 1)
        if len(data) > MAX_FILE:
            raise KeysRejected(f"{path} is larger than {MAX_FILE >> 20} MiB. Name the keys' own file.")
        tables = tomllib.loads(decode_utf8(data))
    except OSError as error:  # without the name, which may be a key that was given to the wrong flag
        raise KeysRejected(f"The file of --keys cannot be read: {error.strerror}. Give a TOML file's path.") from None
    except UnicodeError:
        raise KeysRejected(f"{path} is not UTF-8. Save it in that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        cause = re.sub(r"""\(?['"].*['"],?\)? ?""", "", str(error))
        raise KeysRejected(f"{path} is not TOML: {cause}. {EXAMPLE}") from None
    if not tables:
        raise KeysRejected(f"{path} has no keys. {EXAMPLE}")
    return tables


def check_key(table: dict[str, object]) -> Key:
    if unknown := [field for field in table if field not in Key.__struct_fields__]:
        shown = f"`{unknown[0]}`" if re.fullmatch("[a-z_-]{1,20}", unknown[0]) else "one of the names"
        raise KeysRejected(f"{shown} is not a field. The fields are {', '.join(Key.__struct_fields__)}.")
    if table.get("role", "generate") not in ("generate", "admin", "metrics"):
        raise KeysRejected('`role` must be "generate", "admin" or "metrics".')
    try:
        key = msgspec.convert(table, Key)
    except msgspec.ValidationError as error:
        expected, _, field = str(error).replace(" | null", "").partition(" - at `$.")
        raise KeysRejected(f"`{field} is wrong. {expected}.") from None
    key = msgspec.structs.replace(key, key=key.key.strip())
    if not re.fullmatch(f"[!-~]{{{SHORTEST},}}", key.key):
        raise KeysRejected(f"`key` must be {SHORTEST} or more ASCII characters, with no space: openssl rand -hex 24.")
    if key.tenant is not None and not NAME.fullmatch(key.tenant):
        raise KeysRejected(f"`tenant` must be {NAME_RULE}.")
    if key.role == "metrics":
        if extra := sorted(set(table) - {"key", "role"}):
            raise KeysRejected(f"`{extra[0]}` has no effect: a metrics key reads all metrics, and does nothing else.")
        return key
    if key.prefixes is None:
        raise KeysRejected('`prefixes` is missing. Write ["acme/"] for those ids, [""] for all, or [] for none.')
    for number, prefix in enumerate(key.prefixes, 1):
        if not PREFIX.fullmatch(prefix):
            raise KeysRejected(
                f'prefix {number} must be the start of an id, and end in one of / - _ . : as in "acme/". '
                'Without that, "acme" would also cover "acme2/…". There are no wildcards.'
            )
    if key.role != "admin" and (key.roots is not None or key.pin is not None):
        raise KeysRejected('`roots` and `pin` are for keys that change adapters. Remove them, or add role = "admin".')
    for number, root in enumerate(key.roots or (), 1):
        if not is_root(root):
            raise KeysRejected(f"root {number} must be a folder, hf://org or a bucket's URL, such as s3://bucket/acme.")
    return key


def is_root(root: str) -> bool:
    try:
        if "://" in root and not root.startswith("hf://"):
            parse_bucket_url(root)
    except Problem:
        return False
    return bool(root) and root.isprintable()
