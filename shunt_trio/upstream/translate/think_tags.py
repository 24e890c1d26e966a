"""Separates reasoning that a model writes between tags, such as `<think>`, from its text."""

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
    """Return the index at which the end of `text` may be the beginning of `sequence`.

    If no ending of `text` could grow into `sequence`, return the length of `text`.
    """
    at = text.find(sequence[0], max(len(text) - len(sequence) + 1, 0))
    while at >= 0 and not sequence.startswith(text[at:]):
        at = text.find(sequence[0], at + 1)
    return at if at >= 0 else len(text)


class ThinkTags:
    """Splits an answer's text, which may arrive cut anywhere, into reasoning and the rest.

    Only a tag at the very start of the answer counts.
    """

    def __init__(self) -> None:
        self.tag = ""  # the one that opened the reasoning
        self.is_over = False  # from here on, all is text
        self._is_closed = False
        self._held = ""

    @property
    def is_open(self) -> bool:
        """Whether the reasoning has begun, and its closing tag has not come yet."""
        return bool(self.tag) and not self._is_closed

    def feed(self, piece: str, *, last: bool) -> tuple[str, str]:
        """Take the next piece of text, and return the reasoning and the ordinary text in it.

        What may be part of a tag is held back for the next call, unless this piece is the `last`.
        """
        text = self._held + piece
        self._held = ""
        thought = ""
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
            text = start.removeprefix(self.tag)
            self._is_closed = self.tag == _STRAY
        if not self._is_closed:
            thought, end, text = text.partition(TAGS[self.tag])
            self._is_closed = bool(end)
            if not end and not last:
                cut = unfinished(thought, TAGS[self.tag])
                thought, self._held = thought[:cut], thought[cut:]
        text = text.lstrip()
        self.is_over = bool(text)
        return thought, text
