"""A real `loramux serve` on a free loopback port."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

ADMIN_KEY = "test-admin-key"


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    url: str = ""
    http: httpx.Client | None = None

    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def engine_pid(self):
        return int(re.search(r'engine(?:=|": )(\d+)', self.log())[1])

    def generate(self, **body):
        reply = self.http.post("/generate", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def stream(self, **body):
        """The events of a stream that must end in [DONE]."""
        reply = self.http.post("/generate", json=body | {"stream": True})
        assert reply.status_code == 200, reply.text
        *events, done, rest = reply.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def connect(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port))

    def add(self, id, folder):
        reply = self.http.put(f"/admin/adapters/{id}", json={"source": str(folder)})
        assert reply.is_success, reply.text
        return reply.json()

    def wait_for_log(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log())
            assert match or not ended, f"The server exited with {self.process.returncode}:\n{self.log()}"
            return match

        return wait_until(found, 300, self.log)


@contextmanager
def engine_paused(server):
    engine = psutil.Process(server.engine_pid)
    engine.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        engine.send_signal(signal.SIGCONT)


def scrape(server, **options):
    """Returns a function that sums the samples of a name that have the labels given."""
    reply = server.http.get("/metrics", **options)
    assert reply.headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
    samples = [sample for family in text_string_to_metric_families(reply.text) for sample in family.samples]

    def total(name, **labels):
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    total.samples = samples
    return total


def wait_until(condition, seconds=60, describe=lambda: "The condition never held."):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.02)
    return result


@contextmanager
def serve(model_folder, *flags, env=None, wait=True, command=None, stop_engine=False, verify=True):
    """Yields the Server once it is ready, or with `wait=False` once it listens.

    The defaults below are environment variables, so `flags` and `env` override them. "" unsets one.
    `command` stands in for `loramux serve MODEL`. With `stop_engine`, the engine gets SIGSTOP as soon as it exists.
    """
    with tempfile.TemporaryDirectory(prefix="loramux-test-") as folder:
        defaults = {
            "LORAMUX_PORT": "0",
            "LORAMUX_DEVICE": "cpu",
            "LORAMUX_ADMIN_KEY": ADMIN_KEY,
            "LORAMUX_STORE": f"{folder}/store",
            "LORAMUX_ADAPTER_ROOT": str(Path(model_folder).parent),
            "LORAMUX_KV_MEMORY": "32MiB",
            "LORAMUX_ADAPTER_MEMORY": "32MiB",
            "LORAMUX_HOST_ADAPTER_MEMORY": "64MiB",
            "OMP_NUM_THREADS": "1",
        }
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("LORAMUX_")}
        environment = inherited | defaults | (env or {})
        flags = [str(flag) for flag in flags]
        key = flags[flags.index("--admin-key") + 1] if "--admin-key" in flags else environment["LORAMUX_ADMIN_KEY"]
        log_path = Path(folder, "log")
        with log_path.open("wb") as log:
            command = [*(command or [sys.executable, "-m", "loramux", "serve", str(model_folder)]), *flags]
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        server = Server(process, log_path)
        try:
            if stop_engine:
                server.wait_for_log(r"engine=\d+\s")
                os.kill(server.engine_pid, signal.SIGSTOP)
            server.url = server.wait_for_log(
                rf"(?m)^(?=.*\b{'Ready' if wait else 'Listening'}\b).*url\W+(https?://[\w.:]+)"
            )[1]
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            options = {"timeout": 120, "trust_env": False, "verify": verify}
            with httpx.Client(base_url=server.url, headers=headers, **options) as server.http:
                yield server
        except BaseException:
            print(server.log())
            raise
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
