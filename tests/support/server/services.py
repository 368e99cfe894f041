"""A real Redis and a real S3 server on loopback, from PATH or else from conda-forge."""

import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import redis
from obstore.store import S3Store
from platformdirs import user_cache_path

KEY, SECRET, BUCKET = "loramux-tests", "loramux-tests-secret", "adapters"
GRPC = 10000  # each of SeaweedFS's servers also listens this far above its port
INSTALL = """
import asyncio, os, sys, rattler
async def main(package, prefix):
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # rattler's threads can crash an interpreter that is shutting down, so it gets one of its own
"""


def program(name, package):
    if found := shutil.which(name):
        return found
    prefix = user_cache_path("loramux-tests", ensure_exists=True) / package
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test processes run side by side
        if not (prefix / "installed").exists():
            subprocess.run([sys.executable, "-c", INSTALL, package, prefix], check=True)
            (prefix / "installed").touch()
    return str(prefix / "bin" / name)


def free_ports(count, twin=0):
    """Below the range that the system hands out itself, and each with `port + twin` free as well."""
    ports = []
    with ExitStack() as stack:
        while len(ports) < count:
            port = 12000 + secrets.randbelow(10000)
            with suppress(OSError):
                for number in {port, port + twin}:
                    stack.enter_context(socket.create_server(("127.0.0.1", number)))
                ports.append(port)
    return ports


def eventually(check, seconds=60):
    """Wait until `check` returns something true. The limit only ends a hang."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "still not true after a long wait"
        time.sleep(0.02)
    return result


class Service:
    """A process that tests can stop, start again and freeze."""

    def __init__(self, command, folder, probe, litter=()):
        self._command, self._folder, self._probe, self._litter = command, folder, probe, litter

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def start(self):
        log = self._folder / "log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(self._command, cwd=self._folder, stdout=output, stderr=output)

        def answers():
            assert self.process.poll() is None, log.read_text()
            with suppress(redis.RedisError, httpx.HTTPError):
                return self._probe()

        try:
            eventually(answers)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self.process.kill()
        self.process.wait()
        for path in self._litter:
            path.unlink(missing_ok=True)

    @contextmanager
    def frozen(self):
        """It accepts connections and answers nothing."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(self.process.pid, os.WUNTRACED)  # its threads answer until all have stopped
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


def redis_server(folder):
    (port,) = free_ports(1)
    command = [program("redis-server", "redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]

    def ping():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    service = Service(command, folder, ping)
    service.url = f"redis://127.0.0.1:{port}"
    return service


def s3_server(folder):
    """Has `.env` for processes and `.client()`. Both name static credentials and the loopback endpoint."""
    parts = "master", "volume", "filer", "s3"
    flags = {f"-{part}.port": port for part, port in zip(parts, free_ports(4, twin=GRPC), strict=True)}
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags |= {
        "-dir": folder,
        "-ip": "127.0.0.1",
        "-ip.bind": "127.0.0.1",
        "-s3.config": folder / "s3.json",
        "-s3.port.iceberg": 0,
        "-s3.localSocket": "s3.sock",
        "-filer.localSocket": "filer.sock",
        "-master.volumeSizeLimitMB": 4096,
        "-master.telemetry": "false",
        "-master.peers": "none",
        "-volume.max": 32,
        "-volume.minFreeSpace": 0,
    }
    command = [program("weed", "seaweedfs"), "server", "-s3", *(f"{flag}={value}" for flag, value in flags.items())]
    endpoint = f"http://127.0.0.1:{flags['-s3.port']}"

    def client():
        return S3Store(
            BUCKET,
            endpoint=endpoint,
            access_key_id=KEY,
            secret_access_key=SECRET,
            region="us-east-1",
            client_options={"allow_http": True},
        )

    def writable():
        httpx.get(f"{endpoint}/status", trust_env=False).raise_for_status()
        httpx.post(f"http://127.0.0.1:{flags['-filer.port']}/buckets/{BUCKET}/", trust_env=False)
        return [client().put(key, b"ready") for key in "ab"]  # the second waits out the master's warm-up of 10 s

    sockets = [Path(f"/tmp/seaweedfs-{part}-grpc-{flags[f'-{part}.port'] + GRPC}.sock") for part in parts]
    service = Service(command, folder, writable, sockets)
    service.client, service.url = client, f"s3://{BUCKET}"
    service.env = {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ALLOW_HTTP": "true",
    }
    return service


def without_cloud_settings(monkeypatch):
    """A developer's own settings must not send a test to a real cloud."""
    for name in list(os.environ):
        if name.startswith("AWS_"):
            monkeypatch.delenv(name)
