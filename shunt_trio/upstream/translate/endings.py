"""Maps providers' words for why an answer ended to Anthropic's stop reasons."""

from shunt_trio.upstream.translate.events import StopReason

_WORDS = {
    StopReason.END_TURN: "stop end_turn eos eos_token end complete completed stop_sequence",
    StopReason.TOOL_USE: "tool_calls tool_call tool_use function_call",
    StopReason.MAX_TOKENS: "length max_tokens max_output_tokens",
    StopReason.WINDOW_FULL: "model_context_window_exceeded model_length context_length_exceeded",
    StopReason.REFUSAL: (
        "content_filter content_filtered refusal sensitive safety recitation prohibited_content"
        " blocklist spii guardrail_intervened"
    ),
}
_REASONS = {word: reason for reason, words in _WORDS.items() for word in words.split()}


def reason_for(word: str) -> StopReason | None:
    """Return the stop reason that a provider's `word` means, or None if the word is unknown.

    Callers treat an unknown word as a failure. A detail after a colon, as from Gemini, is ignored.
    """
    return _REASONS.get(word.partition(":")[0].lower())
