"""Names and figures as people see them, in a log, a terminal or a page."""


def printable(text: str, limit: int = 120) -> str:
    """Text that anyone may have written, with nothing in it that a terminal would act on."""
    text = text[:limit]
    return text if text.isprintable() else "".join(filter(str.isprintable, text))


def dollars(amount: float | None, places: int = 2) -> str:
    if amount is None:
        return "unknown"
    return f"{'-' if round(amount, places) < 0 else ''}${abs(amount):,.{places}f}"


def saving(spend: float | None, baseline: float | None) -> float | None:
    """The share of the baseline that was not spent. It may be negative."""
    return None if spend is None or not baseline else 1 - spend / baseline
