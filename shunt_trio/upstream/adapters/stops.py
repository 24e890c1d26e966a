"""Stop sequences, matched here because OpenAI's protocols never say which one was hit."""


class Stops:
    def __init__(self, sequences: list[str]) -> None:
        self._sequences = [sequence for sequence in sequences if sequence]
        self.held = ""

    def feed(self, text: str, *, last: bool = False) -> tuple[str, str | None]:
        """The text that is safe to send, and the sequence that follows it, if one does."""
        if not self._sequences:
            return text, None
        text = self.held + text
        undecided = len(text) if last else min(_unfinished(text, s) for s in self._sequences)
        matches = [(at, s) for s in self._sequences if 0 <= (at := text.find(s)) < undecided]
        cut, matched = min(matches, key=lambda match: match[0], default=(undecided, None))
        self.held = "" if matched else text[cut:]
        return text[:cut], matched


def _unfinished(text: str, sequence: str) -> int:
    """Where the longest tail of `text` starts that more text could make into `sequence`."""
    at = text.find(sequence[0], max(len(text) - len(sequence) + 1, 0))
    while at >= 0 and not sequence.startswith(text[at:]):
        at = text.find(sequence[0], at + 1)
    return at if at >= 0 else len(text)
