import random
from types import SimpleNamespace

import pytest

from loramux.app.api.auth.access import Access
from loramux.app.api.auth.callers import caller_of
from loramux.app.common.errors import Problem
from loramux.app.common.keys import KeysRejected, read_keys
from loramux.app.registry.scope import Scope

SECRET = "s3cret-0123456789"
GOOD = f"""# Société Acme
[acme]
key = "{SECRET}"
role = "admin"
prefixes = ["acme/", "acme-"]
roots = ["/data/acme", "s3://bucket/acme", "hf://acme"]
max_sequences = 4

[everything]
key = "another-0123456789"
prefixes = [""]
tenant = "acme"
"""


@pytest.fixture
def read(tmp_path):
    def read(content, admin_key=None):
        (tmp_path / "keys.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_keys(str(tmp_path / "keys.toml"), admin_key, None)

    return read


def test_a_file_reads_the_same_however_it_was_saved(read):
    keys = read(GOOD)
    assert read(GOOD.rstrip().replace("\n", "\r\n").encode("utf-8-sig")) == keys
    acme, everything = (caller_of(*item) for item in keys.items())
    assert (acme.admin, acme.tenant, acme.pin, acme.max_sequences) == (True, "acme", False, 4)
    assert (everything.admin, everything.tenant, everything.sees_all) == (False, "acme", True)
    assert SECRET not in repr([keys, acme])


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (GOOD, "", "has no keys"),
        (GOOD, f"{SECRET}\n", "line 1"),
        (GOOD, f'{{"acme": "{SECRET}"}}', "not TOML"),
        (GOOD, f'{SECRET} = "admin"', "entry 1 is not a table"),
        (GOOD, f'[{SECRET}]\nrole = "admin"', "entry 1 is not a table with a `key`"),
        (GOOD, f"[{SECRET}]\n[{SECRET}]", "line 2"),
        (f'"{SECRET}"', SECRET, "line 3"),
        (SECRET, "short", r"\[acme\], `key` must be 12"),
        (SECRET, f"Bearer {SECRET}", "no space"),
        (SECRET, "another-0123456789", r"\[everything\], its key is also that of \[acme\]"),
        (SECRET, "the-admin-key", "also that of --admin-key"),
        ("[acme]", "[admin]", "--admin-key has this name"),
        ("[acme]", '["a:b"]', "rename table 1"),
        ("[acme]", f"[{SECRET}]", "rename table 1"),
        ('"admin"', f'"{SECRET}"', "`role` must be"),
        ('"admin"', '"generate"', "`roots` and `pin`"),
        ('"admin"', '"metrics"', "has no effect"),
        ("max_sequences", "max_sequence", "`max_sequence` is not a field"),
        ("max_sequences", SECRET, "not a field"),
        ("= 4", "= 0", "`max_sequences` is wrong.*>= 1"),
        ("= 4", f'= "{SECRET}"', "`max_sequences` is wrong.*got `str`"),
        ('prefixes = [""]', "", "`prefixes` is missing"),
        ('[""]', '"acme/"', "`prefixes` is wrong.*array"),
        ('"acme-"', '"acme"', "prefix 2"),
        ('"acme-"', '"acme/*"', "wildcards"),
        ("s3://", "ftp://", "root 2"),
        ('tenant = "acme"', 'tenant = ""', "`tenant` must be"),
    ],
)
def test_a_bad_file_is_explained_without_its_keys(read, old, new, named):
    with pytest.raises(KeysRejected, match=named) as caught:
        read(GOOD.replace(old, new), "the-admin-key")
    assert SECRET not in str(caught.value)


def test_a_file_that_cannot_be_read_is_explained(read):
    with pytest.raises(KeysRejected, match="not UTF-8"):
        read(GOOD.encode("utf-16"))
    with pytest.raises(KeysRejected, match="No such file") as caught:
        read_keys(SECRET, None, None)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer  "}])
def test_a_blank_key_opens_nothing(headers):
    access = Access(SimpleNamespace(keys=read_keys(None, " \n", None), gateway_metrics=False, cors_origins=()))
    with pytest.raises(Problem, match="needs a key"):
        access.identify(SimpleNamespace(headers=headers), None)


def test_a_listing_covers_each_id_that_is_seen_once():
    rng = random.Random(0)

    def text(longest):
        return "".join(rng.choices("ab/", k=rng.randint(0, longest)))

    for _ in range(500):
        scope, prefix = Scope(prefixes=tuple(text(3) for _ in range(rng.randint(0, 4)))), text(2)
        ids = sorted({text(5) for _ in range(40)})
        listed = [id for part in scope.within(prefix) for id in ids if id.startswith(part)]
        assert listed == [id for id in ids if scope.sees(id) and id.startswith(prefix)]
