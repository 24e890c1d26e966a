"""Cache misses in plain words, for `shunt why`, the status line, the page and replay."""

from shunt_trio.cost.causes import Detour, Finding, Setting, Switch, ToolChanges
from shunt_trio.cost.miss import Cause, Miss
from shunt_trio.cost.prompt_cache import NotKept
from shunt_trio.ledger.rows import TimelineEntry
from shunt_trio.report import words
from shunt_trio.text import counted, dollars, printable, tier_names

MAX_NAMES = 8  # of tools, for one miss

NOT_KEPT = {
    NotKept.TURNED_OFF: "Keep-warm is turned off in the config.",
    NotKept.OTHER_CLIENT: "Keep-warm covers other clients only while a tool call is pending.",
    NotKept.NOT_CLAUDE: "Keep-warm covers only Claude models.",
    NotKept.LOGIN: "Keep-warm needs an API key, and never uses a login.",
    NotKept.GUEST: "Keep-warm never spends a guest's key.",
    NotKept.NOTHING_CACHED: "Keep-warm had nothing to keep, since nothing was cached.",
    NotKept.LONG_LIFE: "Keep-warm does not cover the one-hour cache.",
    NotKept.UNPRICED: "Keep-warm covers only models whose prices show that it pays.",
    NotKept.UNATTENDED: "Keep-warm covers a sub-agent or a `-p` run only while a tool runs.",
    NotKept.UNSUPPORTED_REQUEST: "Keep-warm cannot refresh a request with such settings.",
    NotKept.HORIZON: "Keep-warm did not start, since it does not pay for pauses like yours.",
    NotKept.TOO_LATE: "Keep-warm could not refresh it in time, since a turn was still running.",
    NotKept.SLEPT: "Keep-warm had stopped, because the machine slept.",
    NotKept.RESTARTED: "Keep-warm had stopped, because the gateway was restarted.",
    NotKept.SESSION_ENDED: "Keep-warm had stopped, because the session had ended.",
    NotKept.COMPACTED: "Keep-warm had stopped, because a summary had been written.",
    NotKept.BUDGET: "Keep-warm had stopped, because a budget was used up.",
    NotKept.ELSEWHERE: "Keep-warm had stopped, because the next turn was set to go elsewhere.",
    NotKept.RELOADED: "Keep-warm had stopped, because a reload changed the upstream or the token.",
    NotKept.NO_ROOM: "Keep-warm had stopped, to make room for newer conversations.",
    NotKept.FAILED: "Keep-warm had stopped, because its refreshes met errors.",
    NotKept.MISSED: "Keep-warm had stopped, because a refresh did not read the cache.",
    NotKept.SUSPENDED: "Keep-warm was suspended for this model, after refreshes had missed.",
}
_DETOURS = {
    Detour.ASKED: "The client asked for another model.",
    Detour.RETURNED: "{after} comes first, and {before} had only stood in for it.",
    Detour.OVER_BUDGET: "A budget was used up, and {before} costs money.",
    Detour.PASSED_OVER: (
        "{before} was passed over, as happens after an error there, or when it cannot take a turn."
    ),
    Detour.REROUTED: "The turn's route did not include {before}.",
}
_SETTINGS = {
    Setting.EFFORT: "the effort",
    Setting.THINKING: "the thinking setting",
    Setting.TOOL_CHOICE: "`tool_choice`",
    Setting.SPEED: "the speed",
    Setting.CACHE_LIFE: "the cache's life",
}
BRIEFLY = {
    Cause.COMPACTED: "compaction",
    Cause.MODEL_CHANGED: "model changed",
    Cause.ACCOUNT_CHANGED: "account changed",
    Cause.EXPIRED: "expired in a pause",
    Cause.TOOLS_CHANGED: "tools changed",
    Cause.SYSTEM_CHANGED: "system prompt changed",
    Cause.SETTINGS_CHANGED: "settings changed",
    Cause.HISTORY_CHANGED: "history changed",
    Cause.OUT_OF_REACH: "out of reach",
    Cause.UNKNOWN: "cause unknown",
}


def describe(found: Finding, entry: TimelineEntry | None = None) -> Miss:
    """Return the miss with its explanation. The turn's `entry` tells why it went where it did."""
    names = _tool_names(found.tools) if found.tools else ()
    return Miss(found.cause, found.tokens, found.dollars, _explanation(found, entry), names)


def briefly(miss: Miss, *, is_paid: bool) -> str:
    """Return a miss as the status line shows it. A subscription pays in tokens, not in dollars."""
    size = f"+{dollars(miss.dollars)}" if is_paid else f"of {miss.tokens:,} tokens"
    return f"cache miss {size} ({BRIEFLY[miss.cause]})"


def _explanation(found: Finding, entry: TimelineEntry | None) -> str:
    """Return the sentences for a miss. They quote nothing from a request, so they may be stored."""
    match found.cause:
        case Cause.COMPACTED:
            return "The history was replaced by a summary, which was not in the cache."
        case Cause.MODEL_CHANGED:
            return _model_changed(found, entry)
        case Cause.ACCOUNT_CHANGED:
            return _account_changed(found, entry)
        case Cause.EXPIRED:
            return _expired(found)
        case Cause.TOOLS_CHANGED:
            return _tools_changed(found.tools or ToolChanges())
        case Cause.SYSTEM_CHANGED:
            return f"Block {found.position} of the system prompt changed."
        case Cause.SETTINGS_CHANGED:
            changed = _listed([_SETTINGS[setting] for setting in found.settings])
            return f"A change of {changed} made the cached messages unusable."
        case Cause.HISTORY_CHANGED:
            return f"The history changed from message {found.position} on, as after a rewind."
        case Cause.OUT_OF_REACH:
            return "No marker was near enough to the cached prompt, as after many new blocks."
        case Cause.UNKNOWN if found.was_compared:
            return "Nothing in the request had changed, yet the provider did not read its cache."
        case Cause.UNKNOWN:
            return "The cause cannot be told, since the previous request was not there to compare."


def _model_changed(found: Finding, entry: TimelineEntry | None) -> str:
    """Return the sentences for a miss after a change of model, with the reason for it."""
    before, after = tier_names(found.before, found.after)
    sentences = [f"Moved from {before} to {after}."]
    if entry and (entry.failures or not found.detour):
        sentences.append(words.route_reason(entry).sentence)
    elif found.detour:
        sentences.append(_DETOURS[found.detour].format(before=before, after=after))
    if found.had_cache:
        sentences.append(f"{after} had only an earlier part of this session cached.")
    else:
        sentences.append(f"{after} had no cache of this session.")
    return " ".join(sentences)


def _account_changed(found: Finding, entry: TimelineEntry | None) -> str:
    """Return the sentences for a miss after a change of upstream, key or login."""
    before, after = printable(found.before), printable(found.after)
    if found.switch is Switch.CLIENT_CREDENTIAL:
        return "The client sent another key or login, which has a cache of its own."
    if found.switch is Switch.CONFIGURED_KEY:
        return "A reload changed the key, and the new one has a cache of its own."
    kind = "upstream" if found.switch is Switch.UPSTREAM else "account"
    moved = f"The {kind} {after} answered in place of {before}, and has a cache of its own."
    if entry and entry.failures:
        return f"{moved} {words.route_reason(entry).sentence}"
    if found.detour:
        return f"{moved} {_DETOURS[found.detour].format(before=before, after=after)}"
    return moved


def _expired(found: Finding) -> str:
    """Return the sentences for a cache that expired, with why keep-warm did not prevent it."""
    verb = "expired" if found.is_life_known else "had probably expired"
    expired = f"The cache {verb} in a pause of {_length(found.pause_seconds)}."
    if found.not_kept is NotKept.HORIZON and found.kept_seconds:
        return f"{expired} Keep-warm had stopped after {_length(found.kept_seconds)}."
    if found.not_kept is None:
        return expired
    return f"{expired} {NOT_KEPT[found.not_kept]}"


def _tools_changed(tools: ToolChanges) -> str:
    """Return a sentence that says how many tools were added, removed or edited."""
    groups = {"added": tools.added, "removed": tools.removed, "edited": tools.edited}
    counts = [f"{counted(len(names), 'tool')} {how}" for how, names in groups.items() if names]
    return f"The tool list changed: {_listed(counts) or 'the same tools came in another order'}."


def _tool_names(tools: ToolChanges) -> tuple[str, ...]:
    """Return the names of the changed tools, up to `MAX_NAMES`, and then a count of the rest."""
    names = [printable(name, 80) for name in (*tools.added, *tools.removed, *tools.edited)]
    if len(names) > MAX_NAMES:
        return (*names[:MAX_NAMES], f"and {len(names) - MAX_NAMES:,} more")
    return tuple(names)


def _listed(items: list[str]) -> str:
    """Join `items` as "a, b and c"."""
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def _length(seconds: float) -> str:
    """Return a length of time in minutes, or in hours or days if it is two or more of those."""
    for unit, size in (("day", 86_400), ("hour", 3600)):
        if seconds >= 2 * size:
            return counted(round(seconds / size), unit)
    return counted(round(seconds / 60), "minute")
