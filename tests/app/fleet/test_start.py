"""One short start of Ray. test_fleet.py has the rest, and runs on request."""

import ipaddress

import psutil

from tests.fleets import by_replica, engine_of, replicas_of, serve_fleet
from tests.tiny import make_adapter


def test_two_replicas_serve_an_adapter_from_one_of_them_and_stay_on_loopback(model_folder, tmp_path):
    with serve_fleet(model_folder, 2, "--adapter-root", tmp_path) as server:
        server.add("a", make_adapter(model_folder, tmp_path / "a"))
        body = {"adapter_id": "a", "prompt": "Hi", "max_new_tokens": 4, "ignore_eos": True, "temperature": 0}
        assert "".join(event["text"] for event in server.stream(**body)) == server.generate(**body)["text"]
        assert sorted(by_replica(server, "loramux_generated_tokens_total").values()) == [0, 8]
        assert sorted(by_replica(server, "loramux_adapters", tier="host").values()) == [0, 1]
        assert all('"sharers":2' in " ".join(engine_of(name).cmdline()) for name in replicas_of(server))

        processes = psutil.Process(server.process.pid).children(recursive=True)
        assert any(process.name() == "raylet" for process in processes)
        for process in processes:
            for connection in process.net_connections():
                for address in filter(None, (connection.laddr, connection.raddr)):
                    assert ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback, (process, connection)
    assert server.process.returncode == 0
