"""The mock upstream's handler for Chat Completions and Responses. It refuses what they refuse."""

from tests.support import openai_rules, openai_streams
from tests.support.anthropic_streams import blocks_of
from tests.support.upstream import CUT, Answer, json_answer, sse_answer

_ENDPOINTS = {
    "/chat/completions": (openai_rules.check_chat, openai_streams.chat_stream),
    "/responses": (openai_rules.check_responses, openai_streams.responses_stream),
}


def error(status, message="scripted failure", headers=None, code=None):
    return json_answer({"error": {"message": message, "code": code}}, status, headers)


class OpenAI:
    """`script(seen)` plays the model as for `Anthropic`, with its blocks or an `Answer`."""

    def __init__(self, script=lambda seen: "ok"):
        self.script = script
        self.refusals = []
        self._thoughts = set()

    async def __call__(self, seen):
        check, stream = _ENDPOINTS[seen.path.removeprefix("/v1")]
        try:
            check(seen.json, self._thoughts)
        except openai_rules.Refused as refusal:
            self.refusals.append(str(refusal))
            return error(400, str(refusal))
        played = self.script(seen)
        if isinstance(played, Answer) or played is CUT:
            return played
        blocks = blocks_of(played)
        for block in blocks:
            if block["type"] == "thinking":
                self._thoughts |= {block["thinking"], openai_streams.reasoning_of(block)}
        return sse_answer(stream(blocks))
