"""Finding the file, its secrets, and what it resolves to."""

import re
from pathlib import Path

import pytest

from shunt_trio.config import checks
from shunt_trio.config.address import Address
from shunt_trio.config.checks import warnings
from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import Location, parse
from tests.support.configs import judge, router, table, tiers, upstream

SECRET = "sk-dummy-0123456789"
CLAUDE = table("[[route_prefixes]]", prefix="claude-", provider="anthropic")


@pytest.fixture
def load(tmp_path):
    def load(content, variables=None, **environ):
        for name, data in (("shunt.toml", content), ("shunt.env", variables)):
            if data is not None:
                (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return Location(tmp_path / "shunt.toml", environ).load()

    return load


def named(value):
    return table("[[models]]", id="m", display_name=value)


@pytest.mark.parametrize(
    ("given", "environ", "path", "required"),
    [
        ("/a.toml", {"SHUNT_CONFIG": "/b.toml"}, "/a.toml", True),
        (None, {"SHUNT_CONFIG": "/b.toml", "XDG_CONFIG_HOME": "/x"}, "/b.toml", True),
        (None, {"XDG_CONFIG_HOME": "/x"}, "/x/shunt/shunt.toml", False),
        (None, {"XDG_CONFIG_HOME": ""}, "/h/.config/shunt/shunt.toml", False),
        (None, {"XDG_CONFIG_HOME": "."}, "/h/.config/shunt/shunt.toml", False),
        (None, {}, "/h/.config/shunt/shunt.toml", False),
    ],
)
def test_the_file_is_found_by_option_then_variable_then_home(given, environ, path, required):
    location = Location.find(given, {"HOME": "/h"} | environ)
    assert (location.path, location.required) == (Path(path), required)


def test_without_a_file_the_built_in_config_routes_claude_auto(tmp_path):
    config = Location.find(None, {"HOME": str(tmp_path)}).load()
    routed = config.models["claude-auto"].router
    assert (routed.type, *routed.tiers) == ("adaptive", "claude-opus-5-6", "claude-sonnet-5-6")
    assert config.chain("anything")[0].is_passthrough
    assert not checks.warnings(config)


def test_a_file_replaces_the_built_in_config(load):
    assert not load("").models


def test_a_dangling_link_is_an_error_and_not_the_built_in_config(tmp_path):
    (tmp_path / "shunt.toml").symlink_to("gone")
    with pytest.raises(ConfigError, match="cannot read"):
        Location(tmp_path / "shunt.toml", {}, required=False).load()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("missing.toml", None, "No such file"),
        (".", None, "Is a directory"),
        ("/", None, "Is a directory"),
        ("shunt.yaml", b"", "write the config in TOML"),
        ("shunt.YML", b"", "write the config in TOML"),
        ("wide.toml", "[server]".encode("utf-16"), "not UTF-8"),
        ("huge.toml", b"#" * (5 << 20), "larger than"),
        ("typo.toml", b"[sever]", "sever: unknown key"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_load_error_names_the_file(tmp_path, name, content, words):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=f"^{re.escape(str(tmp_path / name))}: .*{words}"):
        Location(tmp_path / name, {}).load()


@pytest.mark.parametrize(("bom", "end"), [("\ufeff", "\n"), ("", "\r\n"), ("\ufeff", "\r\n")])
def test_a_bom_and_crlf_change_nothing(load, tmp_path, bom, end):
    text = named("${A} ${B}") + tiers("plan_execute") + 'router.planning_prompt = """a\nb"""\n'
    files = (text, "A=1\nB='2'\n")
    assert load(*(bom + each.replace("\n", end) for each in files)) == load(*files)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${A}", "1"),
        ("x${A}y${A}", "x1y1"),
        ("$${A}", "${A}"),
        ("$A $ {A} $$", "$A $ {A} $$"),
        ("${NESTED}", "${A}"),
        ("${EMPTY}", ""),
        ("${file:FILE}", "in ${A} file"),
    ],
)
def test_a_reference_is_expanded_once(load, tmp_path, written, value):
    (tmp_path / "key").write_text("\ufeff in ${A} file\r\n")
    text = "# ${UNSET}\n" + named(written.replace("FILE", str(tmp_path / "key")))
    assert load(text, A="1", NESTED="${A}", EMPTY="").models["m"].display_name == value


def test_keys_are_not_expanded(load):
    assert "${UNSET}" in load('[catalog."${UNSET}"]').catalog


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("${UNSET}", "UNSET is not set"),
        ("${my_key}", "my_key is not set"),
        ("${gsk_a1B2c3}", "the variable is not set"),
        ("${STRAY}", "STRAY is not UTF-8"),
        ("${}", "expected `${NAME}`"),
        ("${1A}", "expected `${NAME}`"),
        ("${vault:x}", "expected `${NAME}`"),
        ("a ${A", "not closed"),
        ("${file:key}", "absolute path"),
        ("x${file:DIR/shunt.toml}", "whole value"),
        ("${file:DIR/missing}", "cannot read"),
    ],
)
def test_a_bad_reference_is_named_by_its_key(load, tmp_path, written, words):
    with pytest.raises(ConfigError, match=rf"models\['m'\].display_name: .*{re.escape(words)}"):
        load(named(written.replace("DIR", str(tmp_path))), A="1", STRAY="a\udcff")


@pytest.mark.parametrize("secret", [SECRET, f"{SECRET}\n{SECRET}"])
@pytest.mark.parametrize(
    "text",
    [
        table("[server]", bind="${S}"),
        table("[server]", default_provider="${S}"),
        table("[server.auth]", tokens_env="${S}"),
        table("[[models]]", id="${S}", surplus=1),
        upstream("${S}"),
        upstream("http://h", auth={"mode": "api_key", "env": "${S}"}),
        upstream("http://h", auth="${S}"),
        upstream("http://h", headers={"x-api-key": "${S}"}),
        tiers(classifier={"target": "${S}"}),
    ],
)
def test_an_error_never_shows_a_secret(text, secret):
    with pytest.raises(ConfigError) as caught:
        parse(text, {"S": secret})
    assert SECRET not in str(caught.value)


def test_no_repr_shows_a_key():
    text = upstream("http://h", auth={"mode": "api_key", "key": SECRET}, headers={"a": SECRET})
    config = parse(text, {"HTTP_PROXY": f"http://me:{SECRET}@proxy"})
    assert SECRET not in repr((config, config.chain("m")))


def test_an_env_key_holds_a_name_after_expansion():
    text = upstream("http://h", auth={"mode": "api_key", "env": "${WHICH}"})
    config = parse(text, {"WHICH": "KEY", "KEY": f" {SECRET}\n"})
    assert config.upstreams["anthropic"].accounts[0].key == SECRET


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("A=b=c", "b=c"),
        ("  export A = b  ", "b"),
        ('A="b # c"', "b # c"),
        ("A='b'  # my key", "b"),
        ("A=b # my key", "b"),
        ("A= # paste it here", ""),
        ("A=b#c", "b#c"),
        ("A=$B", "$B"),
        ("# A=b\n\nA=", ""),
    ],
)
def test_the_variables_file_reads_as_a_shell_user_expects(load, line, value):
    assert load(named("${A}"), line).models["m"].display_name == value


def test_the_environment_beats_the_variables_file(load):
    assert load(named("${A}"), "A=file", A="process").models["m"].display_name == "process"


def test_a_bad_line_of_the_variables_file_is_named_by_number_alone(load):
    with pytest.raises(ConfigError, match=r"shunt\.env, line 2: expected NAME=value$"):
        load("", f"A=1\n{SECRET}")


def test_tokens_split_at_the_first_colon_and_are_trimmed():
    config = parse("[server.auth]", {"SHUNT_CLIENT_TOKENS": " a : 1:2 ,, b:3,"})
    assert config.tokens == {"a": "1:2", "b": "3"}


@pytest.mark.parametrize("tokens", ["", " , ", SECRET, "a:", f":{SECRET}", f"a:{SECRET},a:2"])
def test_bad_tokens_fail_the_load_unseen(tokens):
    with pytest.raises(ConfigError, match=r"server\.auth\.tokens_env: .*SHUNT_CLIENT_T") as caught:
        parse("[server.auth]", {"SHUNT_CLIENT_TOKENS": tokens})
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("bind", ["localhost:1", "[::1]:3001", "127.9.9.9:0"])
def test_a_loopback_bind_needs_no_tokens(bind):
    assert not parse(table("[server]", bind=bind), {}).tokens


def test_the_bind_option_beats_the_file_also_for_the_token_rule():
    assert (
        parse(table("[server]", bind="0.0.0.0:1"), {}, Address("::1", 2)).server.bind == "[::1]:2"
    )
    with pytest.raises(ConfigError, match=r"server\.auth"):
        parse("", {}, Address("0.0.0.0", 1))


@pytest.mark.parametrize(
    ("url", "environ", "proxy"),
    [
        ("https://a.example", {"HTTPS_PROXY": "http://p:1"}, "http://p:1"),
        ("https://a.example", {"https_proxy": "p:1", "HTTPS_PROXY": "http://q"}, "http://p:1"),
        ("https://a.example", {"HTTP_PROXY": "http://p:1"}, None),
        ("http://a.example", {"HTTP_PROXY": "http://p:1"}, "http://p:1"),
        ("https://a.example", {"HTTPS_PROXY": "p", "NO_PROXY": "[::1], .example"}, None),
        ("https://a.example", {"HTTPS_PROXY": "p", "NO_PROXY": "*"}, None),
        ("https://a.example", {"HTTPS_PROXY": "p", "NO_PROXY": "ample"}, "http://p"),
        ("https://localhost", {"HTTPS_PROXY": "p"}, None),
        ("http://[::1]:1", {"HTTP_PROXY": "p"}, None),
        ("https://a.example", {"ALL_PROXY": "p:1"}, "http://p:1"),
        ("https://a.example", {"all_proxy": "p", "HTTPS_PROXY": "q"}, "http://q"),
        ("https://a.example", {"ALL_PROXY": "p", "NO_PROXY": "a.example"}, None),
        ("https://a.example", {"ALL_PROXY": "socks5://p"}, None),
    ],
)
def test_proxy_variables_work_as_in_other_tools(url, environ, proxy):
    assert parse(upstream(url), environ).upstreams["anthropic"].network.proxy == proxy


@pytest.mark.parametrize(
    ("name", "value"), [("ALL_PROXY", f"socks5://me:{SECRET}@p"), ("NODE_EXTRA_CA_CERTS", __file__)]
)
def test_a_network_setting_that_cannot_be_used_gets_a_warning(name, value):
    [warning] = warnings(parse("", {name: value}))
    assert warning.startswith(f"{name} is not used")
    assert SECRET not in warning


def test_a_proxy_of_another_scheme_is_refused_unseen():
    with pytest.raises(ConfigError, match=r"HTTPS_PROXY must be an http or https URL$"):
        parse("", {"HTTPS_PROXY": f"socks5://me:{SECRET}@p"})


@pytest.mark.parametrize(
    ("name", "kind", "url", "variable"),
    [
        ("anthropic", "anthropic", "https://api.anthropic.com", None),
        ("openai", "responses", "https://api.openai.com/v1", "OPENAI_API_KEY"),
        ("xai", "responses", "https://api.x.ai/v1", "XAI_API_KEY"),
        ("kimi", "anthropic", "https://api.moonshot.ai/anthropic", "MOONSHOT_API_KEY"),
        ("zhipu", "anthropic", "https://open.bigmodel.cn/api/anthropic", "ZHIPUAI_API_KEY"),
        ("minimax-cn", "anthropic", "https://api.minimax.cn/anthropic", "MINIMAX_API_KEY"),
        ("openrouter", "anthropic", "https://openrouter.ai/api", "OPENROUTER_API_KEY"),
        ("deepseek", "anthropic", "https://api.deepseek.com/anthropic", "DEEPSEEK_API_KEY"),
        ("zai", "anthropic", "https://api.z.ai/api/anthropic", "ZAI_API_KEY"),
        ("minimax", "anthropic", "https://api.minimax.io/anthropic", "MINIMAX_API_KEY"),
        ("mistral", "openai_chat", "https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
        ("groq", "openai_chat", "https://api.groq.com/openai/v1", "GROQ_API_KEY"),
        (
            "gemini",
            "openai_chat",
            "https://generativelanguage.googleapis.com/v1beta/openai",
            "GEMINI_API_KEY",
        ),
        ("ollama", "openai_chat", "http://127.0.0.1:11434/v1", None),
        ("opencode", "anthropic", "https://opencode.ai/zen", "OPENCODE_API_KEY"),
    ],
)
def test_a_preset_fills_in_an_upstream(name, kind, url, variable):
    made = parse(table("[[upstreams]]", name="anthropic", provider=name), {}).upstreams["anthropic"]
    assert (made.kind, made.base_url) == (kind, url)
    assert [account.variable for account in made.accounts] == ([variable] if variable else [])
    assert made.key_header == ("x_api_key" if name in ("anthropic", "opencode") else "bearer")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {
            "kind": "responses",
            "base_url": "https://api.openai.com/v1",
            "auth": "chatgpt_plan_oauth",
        },
    ],
)
def test_a_provider_table_takes_accounts_for_a_plan_and_for_keys(keys):
    text = table("[providers.chatgpt-plan]", **keys)
    text += table("[[providers.chatgpt-plan.accounts]]", name="work", priority=1)
    text += table("[[providers.openai.accounts]]", name="spare", env="SPARE")
    made = parse(text, {"XDG_STATE_HOME": "/state", "SPARE": "dummy"}).upstreams
    plan, logins = made["chatgpt-plan"], made["chatgpt-plan"].logins
    assert (plan.kind, plan.base_url) == ("responses", "https://api.openai.com/v1")
    assert (plan.dialect, str(logins.folder)) == ("chatgpt-plan", "/state/shunt/chatgpt-plan")
    assert [(account.name, account.priority) for account in logins.listed] == [("work", 1)]
    assert [(each.name, each.key) for each in made["openai"].accounts] == [("spare", "dummy")]


def test_a_provider_table_merges_over_the_built_in_one():
    made = parse(table("[providers.openai]", base_url="http://h/v1/"), {}).upstreams
    assert list(made) == ["anthropic", "openai", "xai"]
    assert (made["openai"].kind, made["openai"].base_url) == ("responses", "http://h/v1")


LADDER = (
    upstream("http://a", effort="low", service_tier="fast")
    + upstream("http://b", "b")
    + upstream("http://c", "c")
    + table("[[models]]", id="p-mapped", upstream_model={"c": "on-c", "b": "on-b"})
    + table("[[routes]]", model="p-exact[1m]", provider="c", upstream_model="first")
    + table("[[routes]]", model="p-exact", provider="b", upstream_model="second")
    + table("[[routes]]", model="tuned", provider="anthropic", effort="max", service_tier="default")
    + table("[[route_prefixes]]", prefix="p-", provider="b")
    + table("[[route_prefixes]]", prefix="p-long", provider="c")
)


@pytest.mark.parametrize(
    ("model", "chain"),
    [
        ("p-mapped", [("b", "on-b"), ("c", "on-c")]),
        ("p-mapped[1M]", [("b", "on-b"), ("c", "on-c")]),
        ("p-exact", [("c", "first")]),
        ("p-longer[1m]", [("b", "p-longer")]),
        ("P-exact", [("anthropic", "P-exact")]),
        ("x[1m][1m]", [("anthropic", "x[1m]")]),
    ],
)
def test_the_first_step_of_the_ladder_to_match_decides(model, chain):
    assert [(hop.upstream.name, hop.model) for hop in parse(LADDER, {}).chain(model)] == chain


def test_a_routes_effort_and_tier_beat_its_upstreams():
    [plain], [tuned] = map(parse(LADDER, {}).chain, ("plain", "tuned"))
    assert (plain.effort, plain.service_tier) == ("low", "priority")
    assert (tuned.effort, tuned.service_tier) == ("max", None)


def test_the_catalog_is_overridden_field_by_field_and_matched_without_dates():
    config = parse(table("[catalog.claude-haiku-4-5]", max_output=9) + "[catalog.mine]", {})
    entry = config.catalog_entry("claude-haiku-4-5-20251001")
    assert (entry.max_output, entry.thinking, entry.system_messages) == (9, "budget", False)
    assert config.catalog_entry("mine").input_price is None
    assert config.catalog_entry("unknown") is None


@pytest.mark.parametrize(
    ("keys", "environ", "expected"),
    [
        ({}, {}, True),
        ({"request_compression": False}, {}, False),
        ({"request_compression": "off"}, {}, True),
        ({}, {"HTTPS_PROXY": "http://proxy.invalid"}, False),
        ({}, {"HTTPS_PROXY": "http://proxy.invalid", "NO_PROXY": "api.anthropic.com"}, True),
        ({}, {"NODE_EXTRA_CA_CERTS": "/ca.pem"}, False),
        ({}, {"SSL_CERT_FILE": "/ca.pem"}, False),
        ({"base_url": "http://localhost:1"}, {}, False),
        ({"base_url": "http://localhost:1", "request_compression": "on"}, {}, False),
        ({"request_compression": True}, {"HTTPS_PROXY": "http://proxy.invalid"}, True),
    ],
)
def test_requests_are_gzipped_by_default_only_straight_to_anthropic(keys, environ, expected):
    config = parse(table("[providers.anthropic]", **keys), environ)
    assert config.upstreams["anthropic"].compresses_requests is expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[providers.codex]", "'codex' is ignored: `codex` is unsupported"),
        (table("[providers.xai]", websocket="auto"), "`websocket` has no effect as a string"),
        (table("[providers.anthropic]", websocket=True), "`websocket` has no effect without"),
        (table("[providers.xai]", request_compression="zstd"), "has no effect as a string"),
        (table("[[routes]]", model="m", provider="xai"), "'xai': XAI_API_KEY is not set"),
        (named("M"), "has no `upstream_model`, router or exact route"),
        (router("noop", "auto"), "/model may hide"),
        (router("noop", "my-claude"), "does not start with `claude` or `anthropic`"),
        (table("[providers.anthropic]", effort="low"), "`effort` has no effect with kind"),
        (table("[providers.openai]", api_key_header="x_api_key"), "`x_api_key` has no effect"),
        (
            table("[[routes]]", model="m", provider="anthropic", service_tier="flex"),
            "`service_tier` has no effect",
        ),
        (2 * table("[[routes]]", model="m", provider="anthropic"), "no effect the second time"),
        (table("[[route_prefixes]]", prefix="c", provider="anthropic"), "an earlier prefix"),
        (tiers(gated_idle_ms=5), "`gated_idle_ms` has no effect, as this router holds no turn"),
        (tiers("adaptive", max_judge_calls=5), "no effect without a `classifier`"),
        (
            router("noop") + table("[[routes]]", model="claude-auto", provider="anthropic"),
            "no effect",
        ),
        (tiers(capable_target="big"), "'big' matches no route"),
        (tiers(capable_target="claude-sonnet-4-6"), "both tiers are the same"),
        (tiers(deescalate_threshold=0.4), "`deescalate_threshold` is below"),
    ],
)
def test_a_doubtful_config_loads_with_one_warning(text, words):
    [warning] = checks.warnings(parse(text + "\n" + CLAUDE, {}))
    assert words in warning


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (tiers("auto"), ["goes up stays up"]),
        (tiers(confidence_threshold=0.4, deescalate_threshold=0.4), []),
        (tiers("adaptive"), []),
        (tiers("adaptive", classifier={"target": "judge"}), ["after 8 judge calls"]),
    ],
)
def test_notes_tell_of_surprising_consequences(text, expected):
    notes = checks.notes(parse(upstream("http://h") + judge("http://h") + text, {}))
    assert all(words in note for words, note in zip(expected, notes, strict=True))


def test_a_user_without_a_home_needs_only_the_xdg_variable(monkeypatch):
    def no_home():
        raise RuntimeError

    monkeypatch.setattr(Path, "home", no_home)
    assert Location.find(None, {"XDG_CONFIG_HOME": "/x"}).path == Path("/x/shunt/shunt.toml")
    with pytest.raises(ConfigError, match="set HOME or XDG_CONFIG_HOME"):
        Location.find(None, {})
