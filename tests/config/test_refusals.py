"""Each rule of the file: a breach names its entry and key, and says what was expected."""

import json
import re
import socket

import pytest

from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import parse
from tests.config.examples import MINIMAL, SCHEMA, URL, entry
from tests.support.configs import router, table, tiers, upstream

AT = "models['claude-auto']"
BOUNDS = (
    "judge_timeout_ms judge_max_response_bytes max_judge_calls gated_max_bytes gated_idle_ms"
    " gated_max_duration_ms"
).split()


def refusal(text, environ=None):
    with pytest.raises(ConfigError) as caught:
        parse(text, environ or {})
    return str(caught.value)


@pytest.mark.parametrize("name", MINIMAL)
def test_a_router_loads_with_its_required_keys_alone(name):
    assert parse(entry(name), {}).models["claude-auto"].is_routed


@pytest.mark.parametrize(
    ("name", "key"),
    [(name, key) for name, (_, keys) in MINIMAL.items() for key in keys]
    + [
        ("composite", f"{k}.{key}")
        for k in ("classifier", "stage")
        for key in MINIMAL["composite"][1][k]
    ]
    + [("custom", "policy.type"), ("custom", "policy.selector")],
)
def test_a_required_key_cannot_be_left_out(name, key):
    assert refusal(entry(name, (key, None))).startswith(f"{AT}.{MINIMAL[name][0]}.{key}: missing")


@pytest.mark.parametrize(
    ("name", "key", "value", "words"),
    [
        *((name, "surplus", 1, "unknown key") for name in MINIMAL),
        *(("stage", bound, 0, "at least 1") for bound in BOUNDS),
        ("stage", "type", "stage_ruoter", "did you mean `stage_router`"),
        ("stage", "type", "prefill", "did you mean `prefill_router`"),
        ("stage", "capable_taget", "big", "did you mean `capable_target`"),
        ("stage", "capable_target", " ", "a model id"),
        ("stage", "picker", "capable", "did you mean `capable_first`"),
        ("stage", "confidence_threshold", 0, "above 0 and at most 1"),
        ("stage", "confidence_threshold", float("nan"), "finite"),
        ("stage", "deescalate_threshold", 1.01, "at most 1"),
        ("stage", "recent_turn_window", 0, "at least 1"),
        ("stage", "recent_turn_window", 2.5, "an integer"),
        ("stage", "min_dwell_turns", -1, "at least 0"),
        ("stage", "session_ttl_seconds", 10**400, "too large"),
        ("stage", "capable_hold_turns", True, "an integer"),
        ("stage", "tool_semantics.plan", ["rEAD"], "built-in"),
        ("stage", "tool_semantics.new", [""], "without white space"),
        ("stage", "tool_semantics.new", ["a b"], "without white space"),
        ("stage", "tool_semantics.new", "Bash", "an array"),
        ("stage", "handoff_notes.escalation_note", " ", "not blank"),
        ("auto", "picker", "capable_first", "unknown key"),
        ("adaptive", "min_dwell_turns", 1, "unknown key"),
        ("adaptive", "settle_turns", 0, "at least 1"),
        ("plan", "planning_prompt", "", "not blank"),
        ("plan", "handoff_prompt", " ", "not blank"),
        ("random", "targets", [], "one or more"),
        ("random", "weights", [1], "one for each"),
        ("random", "weights", [0, 0], "above 0"),
        ("random", "weights", [1e308, 1e308], "finite"),
        ("random", "weights", [-1, 2], "at least 0"),
        ("random", "weights", [float("inf"), 2], "finite"),
        ("random", "seed", -1, "at least 0"),
        ("random", "seed", 2**64, "too large"),
        ("random", "affinity", "agent", "`session`, `request`"),
        ("capability", "mode", "capable", "`capability`, `custom`, `escalation`"),
        ("capability", "threshold_step", 0.26, "at most 1"),
        ("capability", "threshold_step", -0.1, "at least 0"),
        ("capability", "prompt", "Use {{RESPONSE_SCHEMA}}", "must not hold"),
        ("capability", "message_hash_fallback", True, "new_session"),
        ("capability", "recent_turn_window", 0, "at least 1"),
        ("capability", "max_output_tokens", 0, "at least 1"),
        ("custom", "models.any", [], "one or more"),
        ("custom", "models.judge", [], "one or more"),
        ("custom", "models.cheap", ["other"], "models.any"),
        ("custom", "default_target", "judge", "one of any, cheap"),
        ("custom", "prompt", "{{RESPONSE_SCHEMA}}", "must not hold"),
        ("custom", "response_schema", "{", "JSON object"),
        ("custom", "response_schema", '{"type": "objekt"}', "valid JSON Schema"),
        ("custom", "response_schema", '{"type": "json_schema", "schema": {}}', "wrapper"),
        ("custom", "policy.selector", "", "JSON Pointer"),
        ("custom", "policy.selector", "/a~2", "JSON Pointer"),
        ("escalation", "escalation.confirmations", 0, "at least 1"),
        ("escalation", "escalation.window_message_chars", 49, "at least 50"),
        ("escalation", "prompt", "{{RESPONSE_SCHEMA}}", "must not hold"),
        ("composite", "stage.picker", "capable_first", "unknown key"),
        ("composite", "classifier.classify_trigger", "every_request", "`user_turn`"),
        ("advisor", "gate_trigger_pattern", "done", "if, and only if"),
        ("advisor", "max_reviews", 0, "at least 1"),
        ("advisor", "transcript_max_chars", 255, "at least 256"),
        ("advisor", "advisor_temperature", float("nan"), "finite"),
        ("overlay", "by_type", {"a b": "small"}, "without white space"),
        ("judged overlay", "mode", "capability", "`custom`"),
        ("judged overlay", "classify_trigger", "user_turn", "`new_session`, `every_request`"),
        ("judged overlay", "message_hash_fallback", True, "expected false"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_router_key_is_named(name, key, value, words):
    message = refusal(entry(name, (key, value)))
    assert message.startswith(f"{AT}.{MINIMAL[name][0]}.{key}")
    assert words in message


@pytest.mark.parametrize("pattern", [None, "", "(", "a{99999999999999999999}", "(" * 2000])
def test_a_pattern_trigger_needs_a_regular_expression(pattern):
    text = entry("advisor", ("gate_trigger", "pattern"), ("gate_trigger_pattern", pattern))
    assert refusal(text).startswith(f"{AT}.router.gate_trigger_pattern: expected")


def test_a_tool_cannot_be_in_two_lists():
    text = entry("stage", ("tool_semantics", {"observe": ["Bash"], "new": ["bash"]}))
    assert "tool_semantics.new: `bash` is in two lists" in refusal(text)


@pytest.mark.parametrize("keyword", ["$ref", "$id"])
def test_a_response_schema_never_fetches(keyword, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for base in (f"http://127.0.0.1:{server.getsockname()[1]}", tmp_path.as_uri()):
            schema = {"$ref": f"{base}/other.json"}
            if keyword == "$id":
                schema = {"$id": f"{base}/own.json", "items": {"$ref": "other.json"}}
            message = refusal(entry("custom", ("response_schema", json.dumps(schema))))
            assert "response_schema: a `$ref` must point inside" in message
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_response_schema_may_refer_to_its_own_parts():
    schema = {"$defs": {"a": SCHEMA}, "items": {"$ref": "#/$defs/a"}}
    assert parse(entry("custom", ("response_schema", json.dumps(schema))), {}).models


def server(**keys):
    return table("[server]", **keys)


def preset(name="anthropic", provider="anthropic", **keys):
    return table("[[upstreams]]", name=name, provider=provider, **keys)


def keyed(**auth):
    return upstream(URL, auth={"mode": "api_key"} | auth)


def pool(*accounts):
    inline = ", ".join(f"{{ {account} }}" for account in accounts)
    return keyed() + f"auth.accounts = [{inline}]\n"


def plan(**keys):
    return preset(provider="chatgpt-plan", **keys)


def accounts(provider, **keys):
    return table(f"[[providers.{provider}.accounts]]", name="a", **keys)


def mapped(id="m", **backends):
    return table("[[models]]", id=id, upstream_model=backends)


PLAN = {"mode": "chatgpt_plan_oauth"}
UP = "upstreams['anthropic']"
ROUTE = table("[[routes]]", model="m", provider="anthropic")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n\n[server", "not valid TOML.*line 3"),
        ("\n\nx = = 1", "not valid TOML.*line 3"),
        ("a" + ".a" * 990 + " = 1", "nested too deeply"),
        ("[sever]", "sever: unknown key; did you mean `server`"),
        ("[models]\nid = 'x'", "models: expected an array"),
        ("models = [1]", r"models\[1\]: expected a table"),
        (server(bind="example.com:80"), "server.bind: expected an IP address"),
        (server(bind="127.0.0.1"), "server.bind: expected"),
        (server(bind="::1:3001"), "server.bind: expected"),
        (server(bind="127.0.0.1:65536"), "server.bind: expected"),
        (server(bind="0.0.0.0:3001"), "server.auth: missing"),
        (server(bind="[::]:3001"), "server.auth: missing"),
        (server(default_provider="opnai"), "server.default_provider: .*did you mean `openai`"),
        (server(sse_keepalive_seconds=-1), "server.sse_keepalive_seconds: .*at least 0"),
        (server(max_concurrent_requests="9"), "server.max_concurrent_requests: .*an integer"),
        (server(shutdown_timeout_seconds=0), "server.shutdown_timeout_seconds: .*at least 1"),
        (server(shutdown_timeout_seconds=3601), "server.shutdown_timeout_seconds: .*at most 3600"),
        (server(limits={"max_request_bytes": 0}), "server.limits.max_request_bytes: "),
        (server(limits={"max_buffered_bytes": 9}), "server.limits.max_buffered_bytes: "),
        (server(timeouts={"upstream_idle_ms": -1}), "server.timeouts.upstream_idle_ms: "),
        (server(auth={"header": "a b"}), "server.auth.header: expected a header name"),
        (preset() + "[providers.openai]", "providers: use either"),
        (preset("other"), "server.default_provider: no upstream is named 'anthropic'"),
        (preset() * 2, f"{UP}.name: expected a name that no other"),
        (preset(" "), r"upstreams\[' '\].name: .*not blank"),
        ("[[upstreams]]\nprovider = 'xai'", r"upstreams\[1\].name: missing"),
        (preset(provider="olama"), f"{UP}.provider: .*openai, .*did you mean `ollama`"),
        (table("[[upstreams]]", name="anthropic"), f"{UP}.kind: missing"),
        (table("[[upstreams]]", name="anthropic", kind="responses"), f"{UP}.base_url: missing"),
        (upstream(URL).replace('"auth" = "passthrough"', ""), f"{UP}.auth: missing"),
        (upstream(URL, kind="openai"), f"{UP}.kind: .*did you mean `openai_chat`"),
        *(
            (upstream(url), f"{UP}.base_url: expected")
            for url in "example.com ftp://h http:// http://h:x http://h?  http://h/#a http://u:p@h"
            " http://[ http://1.2.3.999 http://xn--a http://é".split()
        ),
        (preset(base_url="https://example.com"), f"{UP}.auth: missing; say `passthrough`"),
        (preset(auth="api_key"), f"{UP}.auth.env: missing"),
        (preset(auth={"mode": "none", "env": "K"}), f"{UP}.auth.env: expected only with"),
        (keyed(env="K", key="k"), f"{UP}.auth.key: expected only one"),
        (keyed(env="sk-live-1"), f"{UP}.auth.env: expected the name of an environment"),
        (keyed(key="a\nb"), f"{UP}.auth: expected a key of printable ASCII"),
        (keyed(env="K", header="x-api-key"), f"{UP}.auth.header: .*did you mean `x_api_key`"),
        (pool(), f"{UP}.auth.accounts: expected one or more"),
        (pool("name='a', env='A'", "name='a', env='B'"), f"{UP}.auth.accounts: .*different names"),
        (pool("name='A', env='A'"), rf"{UP}.auth.accounts\['A'\].name: expected"),
        (pool("name='a'"), rf"{UP}.auth.accounts\['a'\]: expected either `env` or `key`"),
        (
            pool("name='a', key='sk-ant-oat01-x'"),
            r"accounts\['a'\]: .*subscription's login.*forbid",
        ),
        (keyed(key="sk-ant-oat01-x"), f"{UP}.auth: .*subscription's login"),
        (keyed(account="a"), f'{UP}.auth.account: expected only with mode = "chatgpt_plan_oauth"'),
        (plan(kind="openai_chat"), f'{UP}.kind: expected "responses"'),
        *(
            (plan(base_url=url), f"{UP}.base_url: a ChatGPT plan's token goes only to")
            for url in "http://api.openai.com/v1 https://api.openai.com:8443/v1 https://openai.com"
            " https://api.openai.com.example.com https://localhost.example.com".split()
        ),
        (plan(auth=PLAN | {"account": "../a"}), f"{UP}.auth.account: expected a name of"),
        (plan(auth=PLAN | {"account": "a", "accounts": ["b"]}), "accounts: expected only one"),
        (plan(auth=PLAN) + "auth.accounts = [{ name = 'a', env = 'A' }]", "a login has no `env`"),
        (server(pool={"hard_threshold": 0}), "server.pool.hard_threshold: .*above 0"),
        (server(pool={"state_path": "/x"}), "server.pool.state_path: `state_path` is unsupported"),
        (accounts("anthropic"), "^providers.anthropic.accounts: expected only with.*forbid"),
        (accounts("openai"), r"^providers.openai.accounts\['a'\]: expected either `env` or `key`"),
        (accounts("openai", key="a\nb"), r"^providers.openai.accounts\['a'\]: expected a key of"),
        (accounts("openai", token_env="T"), "`token_env` is unsupported"),
        (
            "[providers.xai]\napi_key_env = 'K'\naccounts = ['a']",
            "cannot stand beside `api_key_env`",
        ),
        (preset(service_tier="slow"), f"{UP}.service_tier: expected one of"),
        (preset(max_tokens=0), f"{UP}.max_tokens: .*at least 1"),
        (preset(headers={"Authorization": "x"}), f"{UP}.headers.Authorization: a credential"),
        (preset(headers={"Host": "x"}), f"{UP}.headers.Host: .*hop-by-hop"),
        (preset(headers={"a": "x\r\ny: z"}), f"{UP}.headers.a: .*one line"),
        (preset(retry={"max_retries": 11}), f"{UP}.retry.max_retries: .*at most 10"),
        (preset(retry={"initial_backoff_ms": 0}), f"{UP}.retry.initial_backoff_ms: .*above 0"),
        (preset(retry={"max_backoff_ms": 0}), f"{UP}.retry.max_backoff_ms: .*above 0"),
        (preset(retry={"multiplier": 0.9}), f"{UP}.retry.multiplier: .*at least 1"),
        ("[providers.mine]", "providers.mine.kind: missing"),
        (table("[providers.anthropic]", auth="api_key"), "providers.anthropic.api_key_env: miss"),
        (table("[providers.anthropic]", api_key_env="K"), "providers.anthropic.auth: expected"),
        (table("[providers.anthropic]", base_url="https://h"), "providers.anthropic.auth: missing"),
        ("[[models]]\nid = 'm'\nupstream_model = {}", r"models\['m'\].upstream_model: .*at least"),
        (mapped(anthropic=" "), r"models\['m'\].upstream_model.anthropic: .*not blank"),
        (mapped(**{" ": "x"}), r"models\['m'\].upstream_model, key ' ': .*not blank"),
        (mapped(nowhere="x"), r"models\['m'\].upstream_model: no upstream is named 'nowhere'"),
        (mapped(anthropic="a", xai="b"), r"models\['m'\].upstream_model: failover needs"),
        (mapped("m[1M]", anthropic="a"), r"models\['m\[1M\]'\].id: must not end"),
        (mapped(anthropic="a") + ROUTE, r"models\['m'\].upstream_model: .*\[\[routes\]\]"),
        ("[[models]]\nid = 'm'\n" + mapped(anthropic="a"), r"models\['m'\].id: .*no other entry"),
        (ROUTE.replace("anthropic", "x"), r"routes\['m'\].provider: no upstream"),
        (table("[[route_prefixes]]", prefix="p", provider="x"), r"route_prefixes\['p'\].provider"),
        (table("[catalog.m]", thinking="on"), "catalog.m.thinking: expected one of"),
        (table("[catalog.m]", input_price=-1), "catalog.m.input_price: .*at least 0"),
        (tiers(id="m") + "upstream_model.xai = 'a'", r"models\['m'\].router: cannot stand beside"),
        (tiers(id="m[1m]"), r"models\['m\[1m\]'\].id: must not end"),
        (tiers(id="m") + "[[models]]\nid = 'm'", r"models\['m'\].id: .*no other entry"),
        (tiers(id="m", capable_target="m[1m]"), r"models\['m'\].router: 'm\[1m\]' .*one hop"),
        (tiers(id="m", classifier={"target": "n"}) + router("noop", "n"), ".*'n' .*one hop"),
        (tiers(id="m", classifier={"target": "n"}), r"models\['m'\].router: .*'n' .*passthrough"),
    ],
    ids=lambda value: value[:40],
)
def test_a_breach_of_a_rule_is_named(text, expected):
    pattern = expected.replace(UP, re.escape(UP))
    assert re.search(pattern, refusal(text))


TEAM = "admin gateway spend rate_limits usage oauth_usage status access_control"


@pytest.mark.parametrize(
    "path",
    [
        *(f"server.{name}" for name in TEAM.split()),
        *"sentry otel server.limits.max_url_length server.limits.max_request_header_bytes".split(),
    ],
)
def test_a_feature_of_another_gateway_is_refused_by_name(path):
    assert refusal(f"[{path}]") == f"{path}: `{path.split('.')[-1]}` is unsupported in shunt-trio"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(
            ("auth", f"{name}_oauth")
            for name in "claude chatgpt kimi xai cursor google antigravity".split()
        ),
        *(("kind", name) for name in "cursor gemini antigravity antigravity_cli".split()),
        *(
            ("provider", name)
            for name in "codex grok cursor kimi-code antigravity antigravity-cli".split()
        ),
        *((key, key) for key in "classifier_model sandbox workspace_roots profile_dir".split()),
    ],
)
def test_an_unsupported_upstream_fails_the_load_only_if_it_is_used(key, value):
    text = preset() + table("[[upstreams]]", name="x", account="mine", **{key: value})
    assert list(parse(text, {}).upstreams) == ["anthropic"]
    for use in (
        server(default_provider="x"),
        mapped(x="a"),
        table("[[routes]]", model="m", provider="x"),
        table("[[route_prefixes]]", prefix="m", provider="x"),
    ):
        assert f"`{value}` is unsupported" in refusal(text + use)


@pytest.mark.parametrize(
    ("keys", "why", "instead"),
    [
        ({"auth": "claude_oauth"}, "Anthropic's terms forbid", '"passthrough"'),
        ({"provider": "codex"}, "posing as OpenAI's own client", "`chatgpt-plan`"),
        ({"provider": "cursor"}, "posing as Cursor's own client", "`openrouter`"),
        ({"provider": "grok"}, "posing as xAI's own client", "`xai`"),
        ({"provider": "antigravity"}, "posing as Google's own client", "`gemini`"),
    ],
)
def test_what_is_left_out_on_purpose_says_why_and_what_to_use(keys, why, instead):
    said = refusal(table("[[upstreams]]", name="anthropic", **keys))
    assert why in said and instead in said.partition("Use ")[2]


@pytest.mark.parametrize("declared", ["", "[providers.codex]\neffort = 'high'\n"])
def test_a_built_in_provider_of_another_gateway_is_refused_when_used(declared):
    assert "`codex` is unsupported" in refusal(declared + ROUTE.replace("anthropic", "codex"))


def test_the_gemini_login_of_another_gateway_is_still_set_aside():
    assert "gemini" in parse("[providers.gemini]\neffort = 'high'\n", {}).unsupported


def test_an_unknown_dialect_is_refused_with_the_nearest_name():
    assert "did you mean `llama.cpp`" in refusal(preset() + 'dialect = "llamacpp"\n')


def test_the_built_in_providers_do_not_come_back_when_every_upstream_is_unsupported():
    assert "`codex` is unsupported" in refusal(preset("codex", "codex"))


@pytest.mark.parametrize("upstreams", ["", preset()], ids=["providers", "upstreams"])
def test_the_remedy_for_a_passthrough_judge_loads_when_pasted_in(upstreams):
    text = upstreams
    for id, backend in (("claude-a", "claude-haiku-4-5"), ("claude-b", 'odd"😀')):
        routed = tiers(id=id, classifier={"target": "TARGET"})
        advice, _, remedy = refusal(text + routed.replace('"TARGET"', f"'{backend}'")).partition(
            "\n"
        )
        name = re.search(r'name the judge "(.*)"', advice)[1]
        text += routed.replace("TARGET", name) + remedy + "\n"
        config = parse(text, {"JUDGE_KEY": "dummy"})
        [hop] = config.chain(name)
        assert (hop.model, hop.upstream.key_header) == (backend, "x_api_key")
        assert (hop.upstream.origin[1], hop.upstream.accounts[0].key) == (
            "api.anthropic.com",
            "dummy",
        )
        assert config.chain(backend)[0].is_passthrough


@pytest.mark.parametrize(
    ("variable", "key"),
    [
        ("SHUNT_SERVER__BIND", "server.bind"),
        ("SHUNT_PROVIDERS__OPENAI__BASE_URL", "providers.openai.base_url"),
        ("SHUNT_AUTO_INCLUDE_BUILTIN_MODELS", "auto_include_builtin_models"),
    ],
)
def test_a_variable_that_would_override_a_key_of_the_rust_shunt_is_refused(variable, key):
    harmless = dict.fromkeys(["SHUNT_MY__KEY", "SHUNT_SERVER", "SERVER__BIND"], "x")
    assert parse("", harmless).server.bind == "127.0.0.1:3001"
    said = refusal("", {variable: "hush"})
    assert said.startswith(f"{key}: the variable {variable} ") and "hush" not in said
