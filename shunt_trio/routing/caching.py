"""Tells the model of the prompt cache about each turn that a backend has accepted."""

from shunt_trio.config.resolved import Backend
from shunt_trio.cost.prompt_cache import LastTurn, Prefix, Prompt, PromptCache, is_prompt_reported
from shunt_trio.routing.base import Turn
from shunt_trio.routing.state import Conversation, State
from shunt_trio.wire.facts import Fact
from shunt_trio.wire.usage import Usage


class Cached(Fact):
    """The turn's prompt is now in a backend's cache. Keep-warm and the miss finder read this."""

    cache: PromptCache  # of the turn's conversation
    prompt: Prompt
    prefix: Prefix  # that this turn has left
    last: LastTurn | None  # what the turn before it had left
    had_cache: bool  # the backend held a prefix of this prompt
    likely_read: int  # what `likely_cached` gave before this turn's own prefix was noted


def note_answer(
    state: State, turn: Turn, backend: Backend, prompt: Prompt, usage: Usage, *, is_whole: bool
) -> Conversation | None:
    """Note the prefix that a turn has left. Return its conversation, or None if it left none.

    Routed or not makes no difference. An answer that was cut short, as by Esc, counts if it got as
    far as to report that it used the cache. A side request is no step of the conversation.
    """
    has_used_cache = is_prompt_reported(usage) and usage.prompt > usage.input
    if turn.is_side or turn.is_probe or not (is_whole or has_used_cache):
        return None
    conversation = state.conversations.touch(turn.conversation_key, Conversation)
    cache, last = conversation.cache, conversation.cache.last_turn
    had_cache = cache.find(backend, prompt) is not None
    likely_read = likely_cached(state, turn, backend)
    prefix = cache.write(backend, prompt, usage)
    conversation.size = turn.size
    turn.facts.append(Cached(cache, prompt, prefix, last, had_cache, likely_read))
    return conversation


def likely_cached(state: State, turn: Turn, backend: Backend) -> int:
    """Estimate the tokens that `backend` read from its cache, for an answer that does not say."""
    for fact in turn.facts:
        if isinstance(fact, Cached):
            return fact.likely_read
    if turn.hints.compacted:
        return 0
    return state.conversation(turn).cache.last_tokens(backend, turn.now)
