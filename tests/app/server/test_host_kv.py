"""`--host-kv-memory` through a real server and the real `openai` client."""

import openai
import pytest

from tests.support.server.serving import scrape, serve

pytestmark = pytest.mark.soak
PROMPT = [5 + n * 7 % 200 for n in range(201)]


def test_prefixes_come_back_only_for_their_tenant_salt_and_weights_and_not_after_a_reset(world, tmp_path):
    (tmp_path / "keys.toml").write_text(
        "".join(f'[{n}]\nkey = "the-{n}-key"\nprefixes = [""]\n' for n in ("first", "second"))
    )
    flags = "--kv-memory", "200KiB", "--host-kv-memory", "8MiB", "--keys", tmp_path / "keys.toml"
    with serve(world.model, *flags) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:

        def ask(weights="a", key="the-first-key", **extra):
            """Its cached tokens, after other prompts have pushed everything off the device."""
            others = [[n] * 250 for n in range(5, 8)]
            server.http.post(
                "/v1/completions", json={"model": "x", "prompt": others, "max_tokens": 1}
            ).raise_for_status()
            body = {"ignore_eos": True, "return_token_ids": True} | extra
            reply = client.with_options(api_key=key).completions.create(
                model="x", prompt=PROMPT, max_tokens=4, temperature=0, extra_body=body
            )
            assert reply.choices[0].token_ids == world.greedy(weights, PROMPT, 4)
            return reply.usage.prompt_tokens_details.cached_tokens

        server.add("x", world.root / "a")
        assert [ask(), ask(), ask(key="the-second-key"), ask(cache_salt="pepper"), ask()] == [0, 192, 0, 0, 192]
        total = scrape(server)
        assert total("loramux_kv_pages") < total("loramux_host_kv_pages_used") <= total("loramux_host_kv_pages")
        assert total("loramux_host_kv_spilled_pages_total") > 0 and total("loramux_host_kv_restored_pages_total") >= 24

        server.http.delete("/admin/adapters/x").raise_for_status()
        server.add("x", world.root / "b")
        assert [ask("b"), ask("b")] == [0, 192]
        for paths in ["/reset_prefix_cache"], ["/sleep", "/wake_up"]:
            for path in paths:
                server.http.post(path).raise_for_status()
            assert [ask("b"), ask("b")] == [0, 192]
