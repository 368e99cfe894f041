"""The admin routes, and the promise that they keep, on two real servers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from glob import glob

import pytest

from tests.support.server.registry_rig import PROMPT, variant
from tests.support.server.serving import ADMIN_KEY, wait_until


def problem(reply):
    assert reply.headers["content-type"].startswith("application/problem+json"), reply.text
    return reply.status_code, reply.json()["code"]


@pytest.mark.parametrize("swaps", [50, pytest.param(1000, marks=pytest.mark.soak)])
def test_swaps_under_streaming_load(replicas, adapters, scores, tmp_path, swaps):
    """Version v has the weights of adapters[v % 8], yet bytes of its own, so each is packed and loaded anew."""
    name, answered, stop = f"swap-{swaps}", 0, threading.Event()

    def ask(server, tokens):
        at_least = answered
        events = server.stream(
            input_ids=PROMPT, adapter_id=name, max_new_tokens=tokens, temperature=0, ignore_eos=True, logprobs=True
        )
        version = events[-1]["adapter"]["version"]
        assert version >= at_least
        assert events[0]["output_logprobs"][0] == scores[version % 8]
        ids = [id for event in events for id in event["output_ids"]]
        assert continuations.setdefault((version % 8, tokens), ids) == ids, "it kept its version to the end"
        return version

    def load(server):
        versions = set()
        while wake[server.url].wait() and not stop.is_set():  # paced by the swaps, or they would get little CPU
            wake[server.url].clear()
            versions.add(ask(server, 6))
        return versions

    def swap(version):
        folder = variant(adapters[0], tmp_path / "latest", version % 8)
        with (folder / "adapter_config.json").open("a") as config:
            config.write(" " * version)
        wake[replicas[version % 2].url].set()
        assert replicas[version // 3 % 2].add(name, folder)["version"] == version

    continuations, wake = {}, {server.url: threading.Event() for server in replicas}
    swap(answered := 1)
    with ThreadPoolExecutor() as threads:
        loads = [threads.submit(load, server) for server in replicas]
        try:
            for version in range(2, swaps + 2):
                swap(version)
                answered = version
                if version % 10 == 0:
                    assert ask(replicas[1 - version // 3 % 2], 1) == version
        finally:
            stop.set()
            for event in wake.values():
                event.set()
    assert all(len(load.result()) > swaps // 50 for load in loads)


def test_an_adapters_life_over_http(replicas, adapters):
    one, two = (server.http for server in replicas)
    path = "/admin/adapters/acme/support:v1"
    reply = one.put(path, json={"source": str(adapters[0])})
    assert (reply.status_code, reply.headers["etag"]) == (201, '"1"')
    fields = {"id", "version", "digest", "rank", "modules", "bytes", "pinned", "trained_on", "warnings"}
    assert fields <= reply.json().keys() and reply.json()["id"] == "acme/support:v1"

    files = [("files", (file.name, file.read_bytes())) for file in adapters[1].iterdir()]
    assert problem(two.put(path, files=files, headers={"If-Match": '"7"'})) == (412, "version_mismatch")
    reply = two.put(path, files=files, headers={"If-Match": '"7", "1"'})
    assert (reply.status_code, reply.json()["version"]) == (200, 2)
    assert one.put(path, json={"version": 1, "pinned": True}).json()["version"] == 3
    assert two.get(f"{path}@1").json()["digest"] == two.get(path).json()["digest"]
    assert [version["version"] for version in two.get(path).json()["versions"]] == [1, 2, 3]

    def pinned_on_both():
        places = two.get(path).json()["residency"]
        return len({at["replica"] for at in places if (at["version"], at["tier"]) == (3, "device")}) == 2

    wait_until(pinned_on_both)
    assert not one.put(path, json={"pinned": False}).json()["pinned"]
    one.put("/admin/adapters/acme/zed", json={"source": str(adapters[0])})
    page = one.get("/admin/adapters", params={"prefix": "acme/", "limit": 1}).json()
    rest = two.get("/admin/adapters", params={"prefix": "acme/", "cursor": page["next"]}).json()
    assert [record["id"] for record in page["adapters"] + rest["adapters"]] == ["acme/support:v1", "acme/zed"]
    assert rest["next"] is None

    assert one.delete(path).status_code == 204
    assert problem(two.post("/generate", json={"prompt": "a", "adapter_id": "acme/support:v1"}))[0] == 404
    assert problem(two.delete(path)) == problem(two.get(path)) == (404, "adapter_not_found")


@pytest.mark.parametrize(
    ("method", "path", "options"),
    [
        ("PUT", "/a", {"json": {}}),
        ("PUT", "/a", {"json": {"source": "x", "version": 1}}),
        ("PUT", "/a", {"json": {"sorce": "x"}}),
        ("PUT", "/a", {"json": {"version": 0}}),
        ("PUT", "/a", {"content": b"{"}),
        ("PUT", "/a", {"json": {"source": "x"}, "headers": {"If-Match": "W/"}}),
        ("PUT", "/a", {"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}),
        ("PUT", "/a", {"content": b"", "headers": {"Content-Type": "multipart/form-data; boundary=b"}}),
        (
            "PUT",
            "/a",
            {"content": b"--b\r\n\xff\r\n\r\n", "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
        ),
        ("PUT", "/a", {"files": [("files", ("../adapter_config.json", b"{}"))]}),
        ("PUT", "/a%2F..%2Fb", {"json": {"source": "x"}}),
        ("DELETE", "/a//b", {}),
        ("DELETE", "/a@1", {}),
        ("GET", "/a%00", {}),
        ("GET", "/a@0", {}),
        ("GET", "?limit=0", {}),
        ("GET", "?limit=x", {}),
    ],
)
def test_malformed_calls_are_400s(replicas, method, path, options):
    assert problem(replicas[0].http.request(method, f"/admin/adapters{path}", **options))[0] == 400


def test_an_upload_that_is_too_large_or_broken_off_leaves_nothing(replicas):
    server = replicas[0]
    staging = server.process.args[server.process.args.index("--store") + 1] + "/staging"

    def drafts():
        return glob(f"{staging}/*/*/*")

    def begin(connection, length):
        head = f"PUT /admin/adapters/cut HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {ADMIN_KEY}\r\n"
        head += f"Content-Type: multipart/form-data; boundary=b\r\nContent-Length: {length}\r\n\r\n"
        head += '--b\r\nContent-Disposition: form-data; name="files"; filename="adapter_config.json"\r\n\r\n{'
        connection.sendall(head.encode())

    with server.connect() as connection:
        begin(connection, 1 << 40)
        assert connection.recv(12) == b"HTTP/1.1 413"
    with server.connect() as connection:
        begin(connection, 1 << 20)
        wait_until(drafts)
    wait_until(lambda: not drafts())
    assert problem(server.http.get("/admin/adapters/cut"))[0] == 404
    assert "Traceback" not in server.log()
