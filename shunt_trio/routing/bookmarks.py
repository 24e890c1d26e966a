"""Bookmarks: one more cache marker, so that a model that is returned to finds its prompt cache.

Anthropic looks for a cached prefix only a short way before each marker, and Claude Code marks only
its last message. After a few turns on the other tier, a model's cache is still warm but out of
reach. A marker at the message where that model left off brings it back in reach.

Every bookmark is checked against the answer. After two misses in a row, `adaptive` stops relying
on them for that conversation.
"""

from typing import Self

from msgspec import Struct

from shunt_trio.config.resolved import Backend, Chain
from shunt_trio.cost.prompt_cache import Prefix, Prompt, PromptCache
from shunt_trio.routing.state import Conversation
from shunt_trio.wire.markers import with_bookmark
from shunt_trio.wire.request import Request
from shunt_trio.wire.usage import Usage


class Bookmark(Struct, frozen=True):
    """The place in a conversation up to which `backend` still has the prompt cached."""

    backend: Backend
    prefix: Prefix

    @classmethod
    def find(cls, cache: PromptCache, chain: Chain, prompt: Prompt) -> Self | None:
        """Return a bookmark for the first Claude backend in `chain` whose cache is out of reach.

        Return None if no backend needs one.
        """
        for backend in chain:
            prefix = cache.left_behind(backend, prompt) if backend.is_claude else None
            if prefix and 0 < prefix.length < len(prompt.messages):
                return cls(backend, prefix)
        return None

    def placed_in(self, request: Request) -> Request:
        """Return the request with a cache marker added at the bookmark.

        It is unchanged if it has all the markers that the API allows, or no messages, as in replay.
        """
        return with_bookmark(request, self.prefix.length - 1) if request.messages else request

    def check(self, conversation: Conversation, prompt: Prompt, usage: Usage) -> bool:
        """Return whether the answer read the prefix from the cache, and update the count of misses.

        A hit resets the count only if the bookmark was needed for it.
        """
        is_hit = usage.cache_read * 2 >= self.prefix.tokens
        if not is_hit:
            conversation.misses += 1
        elif not self.prefix.is_within_lookback(prompt):
            conversation.misses = 0
        return is_hit
