"""A strict mock of "Sign in with ChatGPT": the issuer, and the API as a plan's token finds it.

    chatgpt = ChatGPT()                          # a handler for `Upstream`, for both hosts
    chatgpt.url = (await serve(chatgpt)).url     # only on sockets: the issuer is then there
    chatgpt.sign_in(home, "work", seconds=10)    # a login file, without `shunt login`

The rules are from OpenAI's pages, and are written apart from the gateway's code. Whatever breaks
one is refused, and noted in `refusals`.
"""

import base64
import dataclasses
import hashlib
import json
import re
import secrets
from functools import cache
from urllib.parse import parse_qsl, urlencode, urlsplit

from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256

from shunt_trio import clock
from tests.support import configs, openai_rules
from tests.support.openai_rules import Refused, require
from tests.support.providers import Strict, provider
from tests.support.upstream import Answer, json_answer

ISSUER, API = "https://auth.openai.com", "https://api.openai.com/v1"
SCOPE = "openid profile email offline_access resource.invoke chatgpt.tokens.use.direct"
MODEL = "gpt-6-luna"
SECRET = "s3cret"  # is in every token and code, so that a leak is easy to look for
UNSUPPORTED = """
    background conversation max_output_tokens max_tool_calls metadata moderation multi_agent prompt
    prompt_cache_retention safety_identifier temperature top_logprobs top_p truncation user
    previous_response_id
""".split()
_UUID = r"urn:uuid:[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}"


def folder_in(home):
    return home / ".local/state/shunt/chatgpt-plan"


def plan_config(url=API, **keys):
    """The upstream `chatgpt`, and the id `plan` on it."""
    keys = {"name": "chatgpt", "provider": "chatgpt-plan", "base_url": url} | keys
    route = configs.table("[[routes]]", model="plan", provider="chatgpt", upstream_model=MODEL)
    return configs.table("[[upstreams]]", **keys) + route


def plan_error(code, param=None):
    return {"code": f"subscription_sharing_{code}", "message": "Not now", "param": param}


def _packed(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _secret(kind):
    return f"{kind}-{SECRET}-{secrets.token_hex(8)}"


@cache
def signing_key(name="OpenAI's"):
    return rsa.generate_private_key(65537, 2048)


@dataclasses.dataclass
class Grant:
    """One consent. It has one good refresh token at a time."""

    client_id: str
    user: str
    refresh_token: str = ""
    earliest_refresh_at: float = 0
    is_revoked: bool = False


class ChatGPT:
    """`script(seen)` plays the model as for the other mocks; `seen.user` is whose plan pays."""

    def __init__(self, script=lambda seen: "ok"):
        self.script, self.url = script, ISSUER
        self.user = "ada"  # who is at the browser
        self.life, self.earliest = 3600, 0  # of new tokens, in seconds
        self.changes, self.claims = {}, {}  # to its answers, and to its ID tokens
        self.key = signing_key()
        self.on_refresh = None  # an async function, which may wait, and may give another answer
        self.refusals, self.authorizations, self.grants = [], [], []
        self.refreshes = 0  # asked for
        self.access = {}  # token -> its grant, and when it expires
        self._clients, self._codes, self._refresh_tokens, self._models = {}, {}, {}, {}

    async def __call__(self, seen):
        endpoints = {
            "GET /api/accounts/authorize": self._authorize,
            "GET /.well-known/jwks.json": self._keys,
            "POST /api/accounts/oauth/token": self._token,
            "POST /api/accounts/oauth/revoke": self._revoke,
            "POST /v1/responses": self._respond,
        }
        try:
            endpoint = endpoints.get(f"{seen.method} {seen.path}")
            require(endpoint, f"no {seen.method} {seen.path}")
            host = API if endpoint == self._respond and self.url == ISSUER else self.url
            require(str(seen.url).startswith(host), f"{seen.path} is not at {seen.url.host}")
            return await endpoint(seen)
        except Refused as refusal:
            self.refusals.append(str(refusal))
            return json_answer({"error": "invalid_request", "detail": str(refusal)}, 400)

    def sign_in(self, home, name="default", seconds=3600):
        """Writes the login of the user `name`, whose access token has `seconds` left."""
        self.grants.append(grant := Grant(f"oaiapp_{name}", name))
        self._clients[grant.client_id] = name
        tokens = self._issue(grant, seconds)
        login = {"format": 1, "issuer": self.url, "client_id": grant.client_id, "subject": name}
        login |= {key: tokens[key] for key in ("access_token", "refresh_token")}
        login |= {"expires_at": clock.now() + seconds}
        login |= {"earliest_refresh_at": grant.earliest_refresh_at}
        path = folder_in(home) / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(login))
        return path

    def consent(self, url):
        """The user opens `url` and agrees. Gives the address that their browser is sent on to."""
        require(url.startswith(f"{self.url}/api/accounts/authorize?"), "not the issuer's page")
        asked = dict(parse_qsl(urlsplit(url).query))
        is_new = asked["client_id"] == "dynamic_agent_client"
        require(is_new or asked["client_id"] in self._clients, "an unknown client")
        require(("agent_name_hint" in asked) == is_new, "the name goes with a registration only")
        require(re.fullmatch(_UUID, asked["ext_agent_host_id"]), "a bad host id")
        require(re.fullmatch(r"http://127\.0\.0\.1:\d+/auth/callback", asked["redirect_uri"]), "")
        fixed = [asked[key] for key in ("response_type", "resource", "code_challenge_method")]
        require(fixed == ["code", API, "S256"], "a bad response type, resource or method")
        require(set(asked["scope"].split()) == set(SCOPE.split()), "a bad scope")
        for key in ("state", "nonce", "code_challenge"):
            is_fresh = all(asked[key] != earlier[key] for earlier in self.authorizations)
            require(len(asked[key]) >= 32 and is_fresh, f"{key} must be fresh and random")
        self.authorizations.append(asked)
        client_id = f"oaiapp_{secrets.token_hex(4)}" if is_new else asked["client_id"]
        self._clients.setdefault(client_id, self.user)
        self._codes[code := _secret("code")] = asked, client_id, self.user
        query = {"code": code, "state": asked["state"]} | (
            {"client_id": client_id} if is_new else {}
        )
        return f"{asked['redirect_uri']}?{urlencode(query)}"

    async def _authorize(self, seen):
        return Answer(b"", 302, {"location": self.consent(str(seen.url))})

    async def _keys(self, seen):
        modulus = signing_key().public_key().public_numbers().n.to_bytes(256)
        key = {"kty": "RSA", "kid": "one", "alg": "RS256", "n": _packed(modulus), "e": "AQAB"}
        return json_answer({"keys": [{"kty": "EC", "kid": "other"}, key]})

    def _form(self, seen, names):
        require(seen.headers["content-type"] == "application/x-www-form-urlencoded", "no form")
        require("authorization" not in seen.headers, "a public client has no secret")
        form = dict(parse_qsl(seen.body.decode()))
        require(form.keys() == set(names.split()), f"expected {names}, not {sorted(form)}")
        require(form.get("resource", API) == API, "a bad resource")
        return form

    async def _token(self, seen):
        if b"grant_type=refresh_token" in seen.body:
            return await self._refresh(seen)
        form = self._form(seen, "grant_type client_id code code_verifier redirect_uri resource")
        require(form["grant_type"] == "authorization_code", "a bad grant type")
        if form["code"] not in self._codes:
            return json_answer({"error": "invalid_grant", "error_description": form["code"]}, 400)
        asked, client_id, user = self._codes.pop(form["code"])
        challenge = _packed(hashlib.sha256(form["code_verifier"].encode()).digest())
        require(len(form["code_verifier"]) >= 43, "the verifier is too short")
        require(challenge == asked["code_challenge"], "the verifier does not match")
        require(form["redirect_uri"] == asked["redirect_uri"], "another redirect_uri")
        require(form["client_id"] == client_id, "not the issued client id")
        self.grants.append(grant := Grant(client_id, user))
        claims = {"iss": self.url, "aud": [client_id], "sub": user, "email": f"{user}@example.com"}
        claims |= {"exp": clock.now() + 3600, "nonce": asked["nonce"]} | self.claims
        signed = ".".join(_packed(json.dumps(p).encode()) for p in ({"alg": "RS256"}, claims))
        id_token = (
            f"{signed}.{_packed(self.key.sign(signed.encode(), padding.PKCS1v15(), SHA256()))}"
        )
        return json_answer(self._issue(grant, self.life) | {"id_token": id_token} | self.changes)

    async def _refresh(self, seen):
        form = self._form(seen, "grant_type client_id refresh_token resource")
        self.refreshes += 1
        if self.on_refresh and (answer := await self.on_refresh()):
            return answer
        grant = self._refresh_tokens.get(token := form["refresh_token"])
        if grant and not grant.is_revoked and token != grant.refresh_token:
            grant.is_revoked = True
            self.refusals.append("a refresh token was spent twice")
        if not grant or grant.is_revoked:
            return json_answer({"error": "invalid_grant", "error_description": token}, 400)
        require(form["client_id"] == grant.client_id, "not the issued client id")
        require(clock.now() >= grant.earliest_refresh_at, "before earliest_refresh_at")
        return json_answer(self._issue(grant, self.life) | self.changes)

    def _issue(self, grant, seconds):
        access, grant.refresh_token = _secret("access"), _secret("refresh")
        grant.earliest_refresh_at = int(clock.now() + self.earliest) if self.earliest else 0
        self.access[access] = grant, clock.now() + seconds
        self._refresh_tokens[grant.refresh_token] = grant
        return {
            "access_token": access,
            "refresh_token": grant.refresh_token,
            "token_type": "Bearer",
            "expires_in": seconds,
            "scope": SCOPE,
            "earliest_refresh_at": grant.earliest_refresh_at,
        }

    async def _revoke(self, seen):
        form = self._form(seen, "token token_type_hint client_id")
        grant = self._refresh_tokens[form["token"]]
        require(
            (form["token_type_hint"], form["client_id"]) == ("refresh_token", grant.client_id), ""
        )
        require(form["token"] == grant.refresh_token, "a spent token")
        grant.is_revoked = True
        return Answer()

    async def _respond(self, seen):
        token = seen.headers.get("authorization", "").removeprefix("Bearer ")
        grant, expires_at = self.access.get(token, (None, 0))
        if not grant or grant.is_revoked or clock.now() >= expires_at:
            return json_answer({"error": plan_error("invalid_user") | {"message": token}}, 401)
        body = json.dumps(_without_namespaces(seen.json)).encode()
        plain = dataclasses.replace(seen, url=seen.url.copy_with(path="/responses"), body=body)
        plain.user = seen.user = grant.user
        # Each user's model takes back only its own reasoning.
        model = self._models.setdefault(grant.user, Strict(provider("openai-responses")))
        namespaces = [tool["name"] for tool in seen.json.get("tools", ()) if "tools" in tool]
        model.script, model.refusals = self.script, self.refusals
        model.call_members = {"namespace": namespaces[0]} if namespaces else {}
        return await model(plain)


def _without_namespaces(body):
    """Checks the preview's limits. What is left must suit the API as a key finds it."""
    require(not (odd := body.keys() & UNSUPPORTED), f"Unsupported parameter: {odd}")
    require(body.get("store") is False and body.get("stream") is True, "store, or stream")
    require(all(item.get("role") != "system" for item in body["input"]), "a system item")
    openai_rules.check_types(body, openai_rules.ResponseCreateParamsStreaming)
    tools, homes = [], {}
    for tool in body.get("tools", ()):
        require(tool["type"] in ("namespace", "web_search"), "functions must be in a namespace")
        tools += tool.get("tools", [tool])
        homes |= {function["name"]: tool["name"] for function in tool.get("tools", ())}
    for item in body["input"]:
        if item["type"] == "function_call" and item["name"] in homes:
            require(item.get("namespace") == homes[item["name"]], "a call without its namespace")
    choice = body.get("tool_choice")
    require(not isinstance(choice, dict) or choice["type"] != "function", "no such function")
    return body | {"tools": tools} if tools else body
