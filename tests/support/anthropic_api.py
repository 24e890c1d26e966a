"""The mock upstream's handler for the Messages API: strict about requests, and it keeps a bill."""

import inspect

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
        played = [] if seen.json.get("max_tokens") == 0 else self.script(seen)
        played = await played if inspect.isawaitable(played) else played
        if isinstance(played, Answer) or played is CUT:
            return played
        content = anthropic_binding.signed(seen.json, played)
        answer = reply(seen, content, self.billing.charge(seen.json, content).usage)
        if seen.headers.get("authorization", "").removeprefix("Bearer ") in self.subscriptions:
            answer.headers |= {} if self.headers else limit_headers(h5=(0, 5 * 3600))
        answer.headers |= self.headers
        return answer


def in_order(*plays):
    """A script that gives these one by one, and then the last for ever."""
    remaining = list(plays)
    return lambda seen: remaining.pop(0) if len(remaining) > 1 else remaining[0]
