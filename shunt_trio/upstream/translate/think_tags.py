"""Reasoning that a model writes at the start of its text, between tags."""

TAGS = {
    "<think>": "</think>",
    "<thought>": "</thought>",
    "<mm:think>": "</mm:think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
_STRAY = "</think>"  # where the chat template has opened the tag, and the model has nothing to add
_MAX_BLANKS = 64


def unfinished(text: str, sequence: str) -> int:
    """Where the longest tail of `text` starts that more text could make into `sequence`."""
    at = text.find(sequence[0], max(len(text) - len(sequence) + 1, 0))
    while at >= 0 and not sequence.startswith(text[at:]):
        at = text.find(sequence[0], at + 1)
    return at if at >= 0 else len(text)


class ThinkTags:
    """Takes text in pieces that are cut anywhere, and parts the reasoning from the rest."""

    def __init__(self) -> None:
        self.tag = ""  # the one that opened the reasoning
        self.is_over = False  # from here on, all is text
        self._is_closed = False
        self._held = ""

    @property
    def is_open(self) -> bool:
        return bool(self.tag) and not self._is_closed

    def feed(self, piece: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the text that are now certain."""
        text, self._held, thought = self._held + piece, "", ""
        if not self.tag:
            start = text.lstrip()
            self.tag = next((tag for tag in (*TAGS, _STRAY) if start.startswith(tag)), "")
            if not self.tag:
                may_open = any(tag.startswith(start) for tag in (*TAGS, _STRAY))
                if may_open and not last and len(text) < _MAX_BLANKS:
                    self._held = text
                    return "", ""
                self.is_over = bool(start)
                return "", text
            text, self._is_closed = start.removeprefix(self.tag), self.tag == _STRAY
        if not self._is_closed:
            thought, end, text = text.partition(TAGS[self.tag])
            self._is_closed = bool(end)
            if not end and not last:
                cut = unfinished(thought, TAGS[self.tag])
                thought, self._held = thought[:cut], thought[cut:]
        text = text.lstrip()
        self.is_over = bool(text)
        return thought, text
