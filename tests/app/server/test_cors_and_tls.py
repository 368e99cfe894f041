"""--cors-origin, --tls-cert and --tls-key."""

import json
import os
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, nullcontext
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from typer.testing import CliRunner

from loramux.app.api.auth.access import Access
from loramux.app.cli.main import app
from loramux.app.cli.web_flags import check_tls, read_origins
from loramux.app.common.errors import Problem
from loramux.app.common.startup import CannotStart
from tests.support.models.tiny import make_adapter, make_model
from tests.support.paths import ROOT
from tests.support.server.batch_files import read_results, request_line
from tests.support.server.browser import PATIENCE, chromium
from tests.support.server.fleets import serve_fleet
from tests.support.server.serving import ADMIN_KEY, serve

PAGE = "https://app.example"  # only ever in a header
SHORT = {"prompt": "x", "max_new_tokens": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    own, other = authority.issue_cert("127.0.0.1"), authority.issue_cert("127.0.0.1")
    locked = serialization.load_pem_private_key(own.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"word")
    )
    contents = {
        "ca": authority.cert_pem.bytes(),
        "cert": own.cert_chain_pems[0].bytes(),
        "key": own.private_key_pem.bytes(),
        "both": own.private_key_and_cert_chain_pem.bytes(),
        "windows": b"\xef\xbb\xbf" + own.cert_chain_pems[0].bytes().replace(b"\n", b"\r\n"),
        "other": other.private_key_pem.bytes(),
        "locked": locked,
        "empty": b"",
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return SimpleNamespace(**{name: str(folder / name) for name in (*contents, "absent")})


def test_a_bad_certificate_or_key_is_refused_with_the_cause(pem):
    for good in (pem.cert, pem.key), (pem.both, None), (pem.windows, pem.key), (None, None):
        check_tls(*good)
    for cert, key, cause in [
        (None, pem.key, "needs --tls-cert"),
        (pem.absent, pem.key, "--tls-cert does not name a file"),
        (pem.cert, "-----BEGIN PRIVATE KEY-----\n" + "A" * 300, "--tls-key"),
        (pem.key, pem.cert, "--tls-cert has no certificate"),
        (pem.empty, pem.key, "--tls-cert has no certificate"),
        (pem.cert, None, "Name its file with --tls-key"),
        (pem.cert, pem.empty, "--tls-key has no private key"),
        (pem.cert, pem.other, "not that of the first certificate"),
        (pem.cert, pem.locked, "passphrase"),
    ]:
        with pytest.raises(CannotStart, match=cause) as refusal:
            check_tls(cert, key)
        assert "AAAA" not in str(refusal.value)


def test_origins_are_spelt_as_browsers_send_them_and_only_a_server_with_keys_takes_all():
    given = ["HTTPS://App.Example.com:443/", "http://localhost:8080", "http://[::1]:80", "chrome-extension://abc"]
    spelt = "https://app.example.com", "http://localhost:8080", "http://[::1]", "chrome-extension://abc"
    assert read_origins(given, has_keys=False) == spelt and read_origins(["*"], has_keys=True) == ("*",)
    for bad in "*", "null", "example.com", "https://*.example.com", "https://a.com/app", "https://a.com,https://b.com":
        with pytest.raises(CannotStart, match="--cors-origin"):
            read_origins([bad], has_keys=False)


@pytest.mark.parametrize(
    ("host", "origin", "refusal"),
    [("localhost:8000", PAGE, None), ("localhost:8000", PAGE + "0", "Origin"), ("rebound.example", PAGE, "Host")],
)
def test_a_server_without_keys_lets_in_only_the_named_origins(host, origin, refusal):
    access = Access(SimpleNamespace(keys={}, gateway_metrics=False, cors_origins=(PAGE,)))
    with pytest.raises(Problem, match=refusal) if refusal else nullcontext():
        assert access.identify(SimpleNamespace(headers={"host": host, "origin": origin}), None).admin


def test_by_default_no_other_origin_is_allowed(server):
    asking = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    replies = [server.http.request(method, "/generate", json=SHORT, headers=asking) for method in ("OPTIONS", "POST")]
    assert not [name for reply in replies for name in reply.headers if name.startswith("access-control")]


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """The origins of two empty sites. The server allows the first."""
    handler, origins = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site")), []
    with ExitStack() as stack:
        for _ in range(2):
            site = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=site.serve_forever, daemon=True).start()
            stack.callback(site.shutdown)
            origins.append(f"http://127.0.0.1:{site.server_port}")
        yield origins


@pytest.fixture(
    scope="module",
    params=[pytest.param(1, marks=pytest.mark.soak, id="one"), pytest.param(2, marks=pytest.mark.fleet, id="fleet")],
)
def secure(request, pem, sites, tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("secure") / "model")
    flags = "--tls-cert", pem.cert, "--tls-key", pem.key, "--cors-origin", f"{PAGE}/", "--cors-origin", sites[0]
    trust = ssl.create_default_context(cafile=pem.ca)
    start = serve_fleet(model, 2, *flags, verify=trust) if request.param > 1 else serve(model, *flags, verify=trust)
    with start as server:
        server.trust, server.adapter = trust, make_adapter(model, model.parent / "a")
        yield server


def test_replies_streams_and_errors_carry_the_headers_and_a_preflight_needs_no_key(secure):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-api-key"}
    with httpx.Client(base_url=secure.url, verify=secure.trust, trust_env=False, timeout=120) as keyless:
        allowed = keyless.options("/v1/messages", headers=asking | {"Origin": PAGE})
        assert allowed.status_code == 200 and "x-api-key" in allowed.headers["access-control-allow-headers"]
        assert keyless.options("/generate", headers=asking | {"Origin": PAGE + "0"}).status_code == 400
        for origin in PAGE, PAGE + "0":
            headers = {"Origin": origin}
            replies = [
                secure.http.post("/generate", json=SHORT, headers=headers),
                secure.http.post("/generate", json=SHORT | {"stream": True}, headers=headers),
                secure.http.get("/status", headers=headers),
                keyless.get("/health", headers=headers),
                secure.http.post("/v1/completions", json={}, headers=headers),
                keyless.post("/pause", headers=headers),
                secure.http.get("/nowhere", headers=headers),
            ]
            assert [reply.status_code for reply in replies] == [200, 200, 200, 200, 400, 401, 404]
            for reply in replies:
                assert reply.headers.get_list("access-control-allow-origin") == [PAGE] * (origin == PAGE)
                assert "access-control-allow-credentials" not in reply.headers


def test_a_real_browser_streams_from_the_named_origin_and_from_no_other(secure, sites):
    script = """async ([url, key, body]) => {
        const headers = {Authorization: `Bearer ${key}`};
        const reply = await fetch(url, {method: "POST", body, headers}).catch(() => 0);
        return reply && [reply.status, reply.headers.has("x-request-id"), (await reply.text()).includes("[DONE]")];
    }"""
    body, seen = json.dumps(SHORT | {"stream": True}), []
    with chromium() as browser, browser.new_context(ignore_https_errors=True) as context:
        page = context.new_page()
        for origin, key in (sites[0], ADMIN_KEY), (sites[0], "wrong"), (sites[1], ADMIN_KEY):
            page.goto(origin, timeout=PATIENCE)
            seen.append(page.evaluate(script, [f"{secure.url}/generate", key, body]))
    assert seen == [[200, True, True], [401, True, False], 0]


def test_our_commands_and_openais_client_talk_to_it_once_they_trust_its_authority(secure, pem, tmp_path):
    def run(*arguments, url=secure.url, trusted=pem.ca, status=0):
        env = {"LORAMUX_URL": url, "LORAMUX_ADMIN_KEY": ADMIN_KEY, "SSL_CERT_FILE": trusted}
        result = CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    assert secure.url.startswith("https://")
    run("adapters", "add", "a", secure.adapter)
    assert json.loads(run("generate", "x", "-a", "a", "-n", 2, "--json"))["adapter"]["id"] == "a"
    assert "one" in run("bench", "a", "--mix", "one", "--clients", 2, "--prompt-tokens", 8, "--output-tokens", 4)
    (tmp_path / "in").write_text(request_line("1", SHORT | {"adapter_id": "a"}))
    run("batch", tmp_path / "in", tmp_path / "out")
    assert read_results(tmp_path / "out")[0]["response"]["status_code"] == 200
    http = openai.DefaultHttpxClient(verify=secure.trust, trust_env=False)
    with openai.OpenAI(base_url=f"{secure.url}/v1", api_key=ADMIN_KEY, http_client=http) as client:
        assert list(client.completions.create(model="a", prompt="x", max_tokens=2, stream=True))

    assert "set SSL_CERT_FILE" in run("batch", tmp_path / "in", tmp_path / "new", trusted=None, status=1)
    assert "SSL_CERT_FILE cannot be read" in run("generate", "x", trusted=pem.absent, status=1)
    assert "use https://" in run("adapters", "list", url=secure.url.replace("https", "http"), status=1)
    probe = {"LORAMUX_PORT": str(httpx.URL(secure.url).port), "LORAMUX_TLS_CERT": pem.cert}
    probe["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
    subprocess.run(["sh", ROOT / "docker/probe.sh"], env=probe, check=True)
    assert "Traceback" not in secure.log()
