"""Format 1, spelled out as docs/store.md gives it. Users have such stores, so this data must never need an edit."""

import json
import zlib

import pytest
from msgspec.structs import replace

from tests.support.adapters.handmade import CONFIG, PAIR, TEMPLATE, safetensors, write
from tests.support.models.tiny import load_oracle, oracle_logprobs
from tests.support.server.registry_rig import PROMPT, refused, stored_folders, sweep_all, tree

pytestmark = pytest.mark.anyio


BASE = {
    "config.json": b'{"model_type":"llama","num_hidden_layers":2,"hidden_size":8,"intermediate_size":24,'
    b'"num_attention_heads":4,"vocab_size":100}',
    "model.safetensors": safetensors(
        b'{"model.embed_tokens.weight":{"dtype":"F32","shape":[100,8],"data_offsets":[0,3200]}}', 800, 5
    ),
}
FIRST = b"""{"digest":"8fc28e6ef0019cd2fef7d65a4eb737314cae43a7f347a2930bd9abfbe5eaa8e6",
"files":{
"adapter_config.json":{"size":95,"hash":"0c26d8cead23fc0e02ff31f9e45d5ab2613418a38a7fdc0a4d06598ccc18a10f"},
"adapter_model.safetensors":{"size":761,"hash":"febd7e4396925cef3b9aa98a7fd0b5d8b2d53279d6a2db7f72d9c6c61a882cff"}},
"source":"upload","created":"2026-01-01T00:00:00.250000Z","rank":1,"modules":["o_proj"],"bytes":4096,"vocab_size":258,
"trained_on":null,"warnings":[],"invocation_tokens":null,"text_files":[]}"""
SECOND = b"""{"digest":"54e28820741eac52bffbb72547fec70d04a614a17f52560c9561a4d91f7fcbb9",
"files":{
"adapter_config.json":{"size":95,"hash":"0c26d8cead23fc0e02ff31f9e45d5ab2613418a38a7fdc0a4d06598ccc18a10f"},
"adapter_model.safetensors":{"size":761,"hash":"d263f2126f20e03f3b2d1aa7216fdf3118e684ae8755e1e0a51e05ffb0f46747"},
"chat_template.jinja":{"size":26,"hash":"e703c9ca53159a85b77727750c008fc58be92150695ec43d80f890c84bfc09c3"}},
"source":"s3://b/out","created":"2026-01-01T00:00:02Z","rank":1,"modules":["o_proj"],"bytes":4096,"vocab_size":258,
"trained_on":"org/other","warnings":["Mind it."],"invocation_tokens":null,"text_files":["chat_template.jinja"]}"""
ONE, TWO = "files/c5hmqp9fc4.1.1767225600-0000000000a1", "files/c5hmqp9fc4.3.1767225602-0000000000a3"
STORE = {
    "store.json": b'{"format":1,"uid":"0123456789abcdef",'
    b'"base":{"name":"tiny","model_type":"llama","fingerprint":"044c1d5089b5faae3b6958dec44ac560"}}',
    # acme/a: registered, pinned, and given a second version.
    "ids/c5hmqp9fc4/1": b'{"id":"acme/a","number":1,"writer":"1767225600-0000000000a1","time":1767225600.5,"version":1,'
    b'"oldest":1,"pinned_at":0,"folder":"c5hmqp9fc4.1.1767225600-0000000000a1","content":%b}' % FIRST,
    "ids/c5hmqp9fc4/2": b'{"id":"acme/a","number":2,"writer":"1767225601-0000000000a2","time":1767225601.5,"version":1,'
    b'"oldest":1,"pinned_at":2,"folder":"c5hmqp9fc4.1.1767225600-0000000000a1","content":%b}' % FIRST,
    "ids/c5hmqp9fc4/3": b'{"id":"acme/a","number":3,"writer":"1767225602-0000000000a3","time":1767225602.5,"version":2,'
    b'"oldest":1,"pinned_at":2,"folder":"c5hmqp9fc4.3.1767225602-0000000000a3","content":%b}' % SECOND,
    "pinned/c5hmqp9fc4.2": b"",
    f"{ONE}/adapter_config.json": CONFIG,
    f"{ONE}/adapter_model.safetensors": safetensors(PAIR, 128, 3),
    f"{TWO}/adapter_config.json": CONFIG,
    f"{TWO}/adapter_model.safetensors": safetensors(PAIR, 128, 7),
    f"{TWO}/chat_template.jinja": TEMPLATE,
    # b: registered and deleted, and not swept yet.
    "ids/c8/1": b'{"id":"b","number":1,"writer":"1767225603-0000000000b1","time":1767225603.5,"version":1,'
    b'"oldest":1,"pinned_at":0,"folder":"c8.1.1767225603-0000000000b1","content":%b}' % FIRST,
    "ids/c8/2": b'{"id":"b","number":2,"writer":"1767225604-0000000000b2","time":1767225604.5,"version":1,'
    b'"oldest":2,"pinned_at":0,"folder":null,"content":null}',
    "pending/c8.2.1767225604-0000000000b2": b"",
    "files/c8.1.1767225603-0000000000b1/adapter_config.json": CONFIG,
    "files/c8.1.1767225603-0000000000b1/adapter_model.safetensors": safetensors(PAIR, 128, 3),
}


@pytest.fixture
def opened(rig, model_folder, tmp_path, monkeypatch):
    """Only the fingerprint comes from BASE. The rig's own model serves, and is sampled."""
    sample_base = rig.packer.sample_base
    monkeypatch.setattr(rig.packer, "sample_base", lambda folder: sample_base(model_folder))
    engine = replace(rig.settings, model_folder=str(write(tmp_path / "base", BASE)))
    return lambda files: rig.registry(write(tmp_path / "store", files), engine=engine)


async def test_a_store_in_format_1_is_served_swept_and_continued(rig, opened, model_folder, tmp_path):
    store = tmp_path / "store"
    async with opened(STORE) as registry:
        assert [record.id for record in (await registry.page()).adapters] == ["acme/a"]
        shown = await registry.describe("acme/a")
        assert (shown.version, shown.pinned, shown.tier, shown.warnings) == (2, True, "device", ["Mind it."])
        assert [version.source for version in shown.versions] == ["upload", "s3://b/out"]
        for reference, folder in ("acme/a@1", ONE), ("acme/a", TWO):
            expected = oracle_logprobs(load_oracle(model_folder, store / folder), PROMPT)[-1].max().item()
            assert await rig.score(registry, reference) == pytest.approx(expected, abs=3e-4)
        assert (await registry.lease([("acme/a", 1.0)])).text.files == {"chat_template.jinja": TEMPLATE}
        await sweep_all(registry)
        assert {f"files/{name}" for name in await stored_folders(registry)} == {ONE, TWO}
        assert (await registry.put("acme/a", str(store / TWO)))[0].version == 2, "equal files have the stored digest"
        assert (await registry.put("b", str(store / ONE)))[0].version == 2
        assert (await registry.roll_back("acme/a", 1)).version == 3
    new, old = json.loads((store / "ids/c5hmqp9fc4/4").read_bytes()), json.loads(STORE["ids/c5hmqp9fc4/2"])
    own = dict.fromkeys(("source", "created", "bytes"))
    assert new.pop("content") | own == old.pop("content") | own
    folder = f"c5hmqp9fc4.4.{new['writer']}"
    added = {"versions": [[1, 856, False], [2, 882, False], [3, 856, False]], "from_flag": [], "crc": new["crc"]}
    assert new == old | added | {"number": 4, "version": 3, "folder": folder} | {n: new[n] for n in ("writer", "time")}
    assert int(new["crc"], 16) == zlib.crc32((store / "ids/c5hmqp9fc4/4").read_bytes().rpartition(b',"crc"')[0])


async def test_a_newer_format_is_refused_and_left_as_it_is(opened, tmp_path):
    with refused(409, "store_format", "has format 3, and this loramux reads up to 2. Upgrade"):
        async with opened({"store.json": b'{"format":3,"base":"of another form"}'}):
            pass
    assert [name for name in tree(tmp_path / "store") if (tmp_path / "store" / name).is_file()] == ["store.json"]


@pytest.mark.parametrize("copied", ["ids/c5hmqp9fc4/3", "ids/c8/2"])
async def test_an_entry_under_anothers_key_is_damage(opened, copied):
    async with opened(STORE | {"ids/c8/3": STORE[copied]}) as registry:
        with refused(503, "store_damaged", "ids/c8/3"):
            await registry.store.entry("b", 3)


async def test_an_altered_template_is_not_served_and_not_remembered(opened, tmp_path):
    name = f"{TWO}/chat_template.jinja"
    async with opened(STORE | {name: TEMPLATE.upper()}) as registry:
        with refused(503, "store_damaged", name):
            await registry.lease([("acme/a", 1.0)])
        write(tmp_path / "store", {name: TEMPLATE})
        assert (await registry.lease([("acme/a", 1.0)])).text.files == {"chat_template.jinja": TEMPLATE}
