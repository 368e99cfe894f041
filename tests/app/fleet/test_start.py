"""One short start of Ray. test_fleet.py has the rest, and runs on request."""

import ipaddress
import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.models.tiny import make_adapter
from tests.support.server.collector import PARENT, new_trace
from tests.support.server.fleets import by_replica, replicas_of, serve_fleet, url_of
from tests.support.server.keys import bearer, hang_up, table
from tests.support.server.serving import wait_until

LATE_AGENTS = """
import os, sys, time
if "/agent" in " ".join(sys.orig_argv[:3]):
    open(f"{__file__}.held-{os.getpid()}", "w").close()
    while not os.path.exists(f"{__file__}.go") and os.getppid() > 1:
        time.sleep(0.05)
"""


@pytest.mark.soak
def test_two_replicas_serve_an_adapter_from_one_of_them_and_stay_on_loopback(model_folder, tmp_path, collector):
    adapter = make_adapter(model_folder, tmp_path / "a")
    (tmp_path / "sitecustomize.py").write_text(LATE_AGENTS)  # as on a busy machine, where their imports are slow
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}
    env |= collector.environment
    (keys := tmp_path / "keys.toml").write_text(table("acme", "first"))
    with serve_fleet(model_folder, 2, "--adapter-root", tmp_path, "--keys", keys, env=env, wait=False) as server:
        wait_until(lambda: len(list(tmp_path.glob("*.held-*"))) == 2)  # Ray is up, and both of its agents are not
        keys.write_text(table("acme", "second"))
        server.process.send_signal(signal.SIGHUP)
        (tmp_path / "sitecustomize.py.go").touch()
        server.wait_for_log(r"\bReady\b")
        server.wait_for_log("Read the keys again")
        server.add("a", adapter)
        body = {"adapter_id": "a", "prompt": "Hi", "max_new_tokens": 4, "ignore_eos": True, "temperature": 0}
        assert "".join(event["text"] for event in server.stream(**body)) == server.generate(**body)["text"]
        assert sorted(by_replica(server, "loramux_generated_tokens_total").values()) == [0, 8]
        assert sorted(by_replica(server, "loramux_adapters", tier="host").values()) == [0, 1]
        assert server.log().count("sharers=2") == 2

        id, headers = new_trace()
        assert server.http.post("/generate", json=body, headers=headers).is_success
        ingress, replica, decode = map(collector.trace(id, servers=2).get, ["POST", "POST /generate", "decode"])
        assert [span.parent for span in (ingress, replica, decode)] == [PARENT, ingress.id, replica.id]
        assert ingress.attributes["loramux.replica"] in replicas_of(server)

        processes = psutil.Process(server.process.pid).children(recursive=True)
        assert any(process.name() == "raylet" for process in processes)
        for process in processes:
            for connection in process.net_connections():
                for address in filter(None, (connection.laddr, connection.raddr)):
                    assert ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback, (process, connection)

        def accepted(replicas):
            urls, names = [server.url, *map(url_of, replicas)], ["first", "second", "third"]
            return [
                key for url in urls for key in names if server.http.get(f"{url}/status", headers=bearer(key)).is_success
            ]

        replicas = replicas_of(server)
        assert accepted(replicas) == ["second"] * 3
        keys.write_text(table("acme", "third"))
        for process in processes:  # as `systemctl kill` does
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGHUP)
        assert "changed=['acme']" in hang_up(server)
        wait_until(lambda: accepted(replicas) == ["third"] * 3)
        assert replicas_of(server) == replicas
    assert server.process.returncode == 0
