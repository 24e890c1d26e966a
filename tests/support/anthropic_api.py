"""The mock upstream's handler for the Messages API: strict about requests, and it keeps a bill."""

import inspect

from shunt_trio import clock
from tests.support import anthropic_binding, anthropic_rules
from tests.support.anthropic_billing import Billing, count_tokens
from tests.support.anthropic_streams import error, limit_headers, reply
from tests.support.upstream import CUT, Answer, json_answer


class Anthropic:
    """`script(seen)`, async or not, plays the model for each valid turn.

    It gives content (a string, a block or a list), which is billed and sent as a message, or else
    an `Answer` or `CUT`, which is sent as it is.
    """

    def __init__(self, script=lambda seen: "ok", *, bookmarks=True):
        self.script = script
        self.billing = Billing(bookmarks)
        self.refusals = []
        self.headers = {}  # for every answer that is billed
        self.subscriptions = {"dummy-login"}  # the tokens whose answers always report a window

    async def __call__(self, seen):
        if not seen.path.endswith(("/v1/messages", "/v1/messages/count_tokens")):
            return error(404, "Not found")
        betas = seen.headers.get("anthropic-beta", "")
        if complaint := next(anthropic_rules.complaints(seen.json, betas), None):
            self.refusals.append(complaint)
            return error(400, complaint)
        if seen.path.endswith("/count_tokens"):
            return json_answer({"input_tokens": count_tokens(seen.json)})
        began = clock.now()
        played = [] if seen.json.get("max_tokens") == 0 else self.script(seen)
        played = await played if inspect.isawaitable(played) else played
        if isinstance(played, Answer) or played is CUT:
            return played
        content = anthropic_binding.signed(seen.json, played)
        charge = self.billing.charge(seen.json, content, workspace_of(seen), began)
        answer = reply(seen, content, charge.usage)
        if seen.headers.get("authorization", "").removeprefix("Bearer ") in self.subscriptions:
            answer.headers |= {} if self.headers else limit_headers(h5=(0, 5 * 3600))
        answer.headers |= self.headers
        return answer


def workspace_of(seen):
    """Each key at each host is a workspace of its own. A login keeps its own with a new token."""
    is_login = "oauth-" in seen.headers.get("anthropic-beta", "")
    key = seen.headers.get("x-api-key") or seen.headers.get("authorization")
    return f"{seen.headers.get('host')} {'login' if is_login else key}"


def in_order(*plays):
    """A script that gives these one by one, and then the last for ever."""
    remaining = list(plays)
    return lambda seen: remaining.pop(0) if len(remaining) > 1 else remaining[0]
