"""Tags, splits and labels on two real servers that share a store, over HTTP and from the command line."""

import math
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from loramux.app.registry.splits import choose_version
from tests.support.server.registry_rig import KEEP, PROMPT, ask, command, unique, versions
from tests.support.server.serving import ADMIN_KEY

pytestmark = pytest.mark.usefixtures("clean")


@pytest.fixture
def clean(replicas):
    yield
    for record in replicas[0].http.get("/admin/adapters?prefix=release/").json()["adapters"]:
        replicas[1].http.delete(f"/admin/adapters/{record['id']}").raise_for_status()


@pytest.fixture
def id(request, replicas, adapters):
    """A new id with three versions. Version v has the weights of adapters[v]."""
    id = f"release/{request.node.name.replace('[', '-').rstrip(']')}"[:100]
    for version in 1, 2, 3:
        replicas[version % 2].add(id, adapters[version])
    return id


def put(server, id, if_match=None, **body):
    return server.http.put(f"/admin/adapters/{id}", json=body, headers={"If-Match": if_match} if if_match else {})


def streamed(server, reference, scores, tokens, **body):
    """The version that the reply names, which must be the one that PEFT says made it, and the reply's ids."""
    options = {"temperature": 0, "ignore_eos": True, "logprobs": True}
    events = server.stream(input_ids=PROMPT, adapter_id=reference, max_new_tokens=tokens, **options, **body)
    version = events[-1]["adapter"]["version"]
    assert events[0]["output_logprobs"][0] == scores[version % 8]
    return version, [token for event in events for token in event["output_ids"]]


@pytest.mark.parametrize("moves", [20, pytest.param(500, marks=pytest.mark.soak)])
def test_a_tag_moves_under_streaming_load(replicas, adapters, scores, id, tmp_path, moves):
    """Pushes meanwhile retire the versions that the tag has left, and the sweepers remove their files."""
    rng, named, answered, stop = random.Random(0), [{1}], 0, threading.Event()
    continuations, wake = {}, {server.url: threading.Semaphore(0) for server in replicas}

    def ask_prod(server, tokens):
        since = answered
        version, ids = streamed(server, f"{id}@prod", scores, tokens)
        assert any(version in target for target in named[since:]), "the tag named it while the request was open"
        assert continuations.setdefault((version % 8, tokens), ids) == ids, "it kept its version to the end"

    def load(server):
        ask_prod(server, 6)
        while wake[server.url].acquire() and not stop.is_set():  # paced by the moves, or they would get little CPU
            ask_prod(server, 6)

    put(replicas[0], id, tags={"prod": 1, "first": 1}).raise_for_status()
    with ThreadPoolExecutor() as threads:
        loads = [threads.submit(load, server) for server in replicas]
        try:
            for move in range(1, moves + 1):
                mover, other = rng.sample(replicas, 2)
                if move % 10 == 0:
                    version = 3 + move // 10
                    other.add(id, unique(adapters[version % 8], tmp_path / "latest", version))
                chosen = rng.sample(sorted(set(versions(mover, id)) - named[-1]), 1 if move % 3 else 2)
                named.append(set(chosen))
                wake[rng.choice(replicas).url].release()
                put(mover, id, tags={"prod": {version: rng.randint(1, 9) for version in chosen}}).raise_for_status()
                answered = move
                if move % 5 == 0:
                    ask_prod(other, 1)
        finally:
            stop.set()
            for semaphore in wake.values():
                semaphore.release()
    assert [load.exception() for load in loads] == [None, None]
    assert ask(replicas[1], f"{id}@first") == scores[1] and len(versions(replicas[1], id)) <= KEEP + 3


@pytest.mark.soak
def test_a_split_is_met_within_its_sampling_error(replicas, scores, id):
    """The count is further than 6 standard deviations from its mean in fewer than one run in a hundred million."""
    count, share = 600, 0.25
    put(replicas[0], id, tags={"prod": {"1": 75, "2": 25, "3": 0}}).raise_for_status()
    with ThreadPoolExecutor(8) as threads:
        seen = Counter(threads.map(lambda n: streamed(replicas[n % 2], f"{id}@prod", scores, 1)[0], range(count)))
    assert seen.keys() == {1, 2} and abs(seen[2] - count * share) <= 6 * math.sqrt(count * share * (1 - share))


def test_a_user_has_one_version_on_every_replica(replicas, scores, id):
    weights, users = {1: 1, 3: 1}, [f"user-{n}" for n in range(10)]
    put(replicas[0], id, tags={"prod": weights}).raise_for_status()
    expected = [choose_version(id, weights, user) for user in users]
    assert set(expected) == {1, 3}
    for server in replicas:
        assert [streamed(server, f"{id}@prod", scores, 1, user=user)[0] for user in users] == expected


def test_of_two_racing_moves_with_one_etag_only_one_applies(replicas, id):
    with ThreadPoolExecutor(2) as threads:
        for turn in range(6):
            etag = replicas[turn % 2].http.get(f"/admin/adapters/{id}").headers["etag"]
            assert etag == (f'"3.{turn}"' if turn else '"3"')
            targets = [{"1": turn + 1, "2": 1}, {"1": turn + 1, "3": 1}]
            calls = [threads.submit(put, replicas[n], id, etag, tags={"prod": targets[n]}) for n in (0, 1)]
            statuses = [call.result().status_code for call in calls]
            assert sorted(statuses) == [200, 412]
            assert replicas[1].http.get(f"/admin/adapters/{id}").json()["tags"]["prod"] == targets[statuses.index(200)]
    stale = put(replicas[0], id, '"3"', labels={"a": "b"}).json()
    assert stale["code"] == "version_mismatch" and '"3.6"' in stale["detail"]
    assert put(replicas[0], id, '"3.5"', version=1).status_code == 412
    assert put(replicas[0], id, '"3"', version=1).headers["etag"] == '"4"', "a version still does for content"


def test_edits_leave_the_rest_and_may_come_with_content(replicas, adapters, scores, id):
    one, two = replicas
    text = 'a=b <i>"\n\x1b[2J\u2028 ü'
    reply = put(one, id, tags={"prod": 1, "v1.0-rc": {"2": 7}}, labels={"team": "support", "note ü": text})
    assert (reply.status_code, reply.json()["version"], reply.json()["tags"]) == (200, 3, {"prod": 1, "v1.0-rc": 2})
    record = put(two, id, source=str(adapters[4]), tags={"v1.0-rc": None, "next": 4}, labels={"team": None}).json()
    assert (record["tags"], record["labels"], record["etag"]) == ({"next": 4, "prod": 1}, {"note ü": text}, "4")
    assert [ask(one, id + name) for name in ("", "@prod", "@next")] == [scores[4], scores[1], scores[4]]
    assert ask(one, f"{id}@v1.0-rc") == ask(one, f"{id}@Prod") == "tag_not_found"
    shown = one.http.get(f"/admin/adapters/{id}@prod")
    assert (shown.json()["version"], shown.json()["tags"], shown.headers["etag"]) == (1, record["tags"], '"4"')

    def listed(*labels, **query):
        page = two.http.get("/admin/adapters", params={"label": labels, "prefix": "release/"} | query).json()
        return [record["id"] for record in page["adapters"]], page["next"]

    for name, team in ("x", "red"), ("y", "blue"), ("z", "red"):
        put(one, f"release/{name}", source=str(adapters[0]), labels={"team": team, name: ""}).raise_for_status()
    assert listed(f"note ü={text}") == ([id], None)
    assert listed("team=red", limit=1) == (["release/x"], "release/x")
    assert listed("team=red", cursor="release/x") == listed("team", "z=") == (["release/z"], None)
    assert listed("team=") == listed("team=red", "y") == ([], None)


def test_a_bad_edit_is_refused_whole(replicas, id):
    server = replicas[0]
    before = put(server, id, tags={f"t{n}": 1 for n in range(63)}, labels={f"l{n}": "" for n in range(63)}).json()
    refusals = {
        "invalid_tag": [
            *({"tags": {name: 1}} for name in ("", "3", "a b", "a/b", "a@b", "é", "a\n", "a" * 65)),
            *({"tags": {"t0": target}} for target in (0, {}, {"1": 0}, {"1": -1, "2": 2}, {"1": 1e300, "2": 1})),
            {"tags": {"t0": dict.fromkeys(range(1, 10), 1)}},
            {"tags": {"one": 1, "more": 1}},
            {"tags": {f"t{n}": None for n in range(10_000)}},
        ],
        "invalid_label": [
            *({"labels": {name: "x"}} for name in ("", "a=b", "a\n", "a" * 129)),
            {"labels": {"l0": "ü" * 4096}},
            {"labels": {"one": "", "more": ""}},
        ],
        "invalid_request": [{"tags": {"t0": "2"}}, {"tags": {"t0": {"v2": 1}}}, {"labels": {"a": 1}}, {"tags": []}],
        "version_not_found": [{"tags": {"t0": 2, "t1": {"1": 1, "4": 0}}, "labels": {"l0": "x"}, "pinned": True}],
    }
    for code, bodies in refusals.items():
        for body in bodies:
            assert put(server, id, **body).json().get("code") == code, str(body)[:200]
    assert put(server, id, tags={}).json() == before
    assert put(server, "release/absent", tags={"prod": 1}).json()["code"] == "adapter_not_found"


def test_the_commands(replicas, id):
    def run(*arguments, status=0):
        return command("adapters", *arguments, "--url", replicas[0].url, "--admin-key", ADMIN_KEY, status=status)

    assert run("tag", id, "prod", 1) == f"{id}@prod: version 1\n"
    assert '"3.1"' in run("tag", id, "prod", 2, "--if-match", 3, status=1)
    assert "2 (90%), 3 (10%)" in run("tag", id, "prod", "3=0.5", "2=4.5", "--if-match", "3.1")
    assert run("tag", id, "next", "2=90%", "3=10%", "--json")["tags"]["next"] == {"2": 90, "3": 10}
    assert "Removed" in run("tag", id, "next", "--remove")
    for arguments in (), (1, "--remove"), (1, 2), ("1=1", "1=2"), ("v1",), ("1=nan",), (1, "--if-match", "é"):
        run("tag", id, "prod", *arguments, status=2)
    assert "starts with a letter" in run("tag", id, 3, 1, status=1)

    assert run("label", id, "team=a=b", "gone=", "note=[red]\x1b[2J") == "gone=\nnote=[red]\\x1b[2J\nteam=a=b\n"
    assert list(run("label", id, "--remove", "gone", "--json")["labels"]) == ["note", "team"]
    for arguments in (), ("team",), ("team=\udcff",):
        run("label", id, *arguments, status=2)
    listed, shown = run("list", "--label", "team=a=b"), run("show", id)
    assert "prod: 2 (90%), 3 (10%)" in listed and "note=[red]\\x1b[2J; team=a=b" in listed
    assert {"Tag prod: version 2 (90%), 3 (10%)", "Label note=[red]\\x1b[2J", "ETag: 3.6"} <= set(shown.splitlines())
    assert run("list", "--label", "team=a", "--json") == []
