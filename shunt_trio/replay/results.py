"""Presents what a replay found: as a table with notes, turn by turn, and as JSON."""

import shlex
import time
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import asdict

from shunt_trio.config.routers import public_id
from shunt_trio.cost.miss import Cause
from shunt_trio.cost.prices import Dollars, plus
from shunt_trio.cost.prompt_cache import NotKept
from shunt_trio.replay.comparison import Comparison
from shunt_trio.replay.options import ModelAlone, RouterOption, Tally, TurnRow
from shunt_trio.replay.recorded import Recorded
from shunt_trio.report import words
from shunt_trio.report.misses import BRIEFLY, NOT_KEPT
from shunt_trio.report.spending import note_lines, parts_lines
from shunt_trio.text import aligned, counted, dollars, model_name, printable, saving, tier_names

NOTABLE_SHARE = 0.1  # of the recorded cost, from which a difference between rows gets a note


class Option(Struct):
    """One row of the table. `--json` gives these as `options`."""

    name: str
    cost: Dollars
    compared_with: str  # the id of the capable model
    baseline_cost: Dollars  # on that model alone
    run: str | None = None  # the command, and the keys of the config, that choose this option
    capable_share: float | None = None  # of the turns
    costlier_sessions: int | None = None  # than on the capable model alone
    is_baseline: bool = False  # it is that model alone


def options(comparison: Comparison) -> list[Option]:
    """Return the rows: as recorded, then each capable model alone, followed by its routers."""
    first = next(iter(comparison.alone.values()))
    rows = [Option("as recorded", comparison.recorded.cost, first.target, first.total.baseline)]
    for target, alone in comparison.alone.items():
        name, cost = model_name(target), alone.total.baseline
        run = _without_gateway(alone)
        rows.append(Option(f"{name} alone", cost, target, cost, run, 1.0, is_baseline=True))
        run = _through_gateway(target)
        if not comparison.config.server.keep_warm:
            run += "  # with keep_warm = true in [server]"
        rows.append(_option(f"{name} with keep-warm", run, target, alone.total))
        for routed in comparison.routed:
            if routed.tiers.capable == target:
                run = _through_gateway(routed.model)
                if routed.is_paced:
                    run += '  # with pace = "always" in [models.router]'
                rows.append(_option(routed_name(routed), run, target, routed.total))
    return rows


def routed_name(option: RouterOption) -> str:
    """Return the name of a router's row."""
    return f"{option.model}, paced" if option.is_paced else option.model


def _option(name: str, run: str, capable: str, total: Tally) -> Option:
    """Return the table's row for an option whose sums are `total`."""
    is_priced = total.cost is not None and total.baseline is not None
    costlier = total.costlier_sessions if is_priced else None
    share = total.capable_turns / total.turns
    return Option(name, total.cost, capable, total.baseline, run, share, costlier)


def _through_gateway(model: str) -> str:
    """Return the shell command that starts Claude Code with `model` through the gateway."""
    return f"shunt claude --model {shlex.quote(model)}"


def _without_gateway(alone: ModelAlone) -> str:
    """Return the command for one model alone. Any model but Claude needs the gateway even so."""
    if alone.backend.is_claude:
        return f"claude --model {shlex.quote(alone.backend.model)}"
    return _through_gateway(alone.target)


def heading(recorded: Recorded) -> str:
    """Return the line that says how many sessions were replayed, and from when."""
    days = (time.strftime("%F", time.localtime(at)) for at in (recorded.first_at, recorded.last_at))
    sizes = f"{counted(recorded.sessions, 'session')}, {counted(recorded.turns, 'turn')}"
    return f"{sizes}, {' to '.join(days)}"


def table(comparison: Comparison) -> list[list[str]]:
    """Return the cells of the table, with the headings first."""
    names = [model_name(target) for target in comparison.alone]
    capable = names[0] if len(names) == 1 else "capable model"
    rows = [["option", "cost", f"vs {capable} alone", f"on {capable}", "costlier sessions", "run"]]
    for option in options(comparison):
        change = "" if option.is_baseline else _change(option.cost, option.baseline_cost)
        if change and len(names) > 1:
            change += f" ({model_name(option.compared_with)})"
        share = "" if option.capable_share is None else f"{option.capable_share:.0%}"
        costlier = "" if option.costlier_sessions is None else f"{option.costlier_sessions:,}"
        rows.append([option.name, dollars(option.cost), change, share, costlier, option.run or ""])
    return rows


def _change(cost: Dollars, baseline: Dollars) -> str:
    """Say how much more or less `cost` is than `baseline`."""
    share = saving(cost, baseline)
    if share is None:
        return "unknown"
    if not round(share, 3):
        return "the same"
    return f"{abs(share):.1%} {'less' if share > 0 else 'more'}"


def caveat(comparison: Comparison) -> str:
    """Return the paragraph that says what the figures can and cannot tell."""
    names = {tier_names(*option.tiers)[1] for option in comparison.routed}
    efficient = names.pop() if len(names) == 1 else "the cheaper model"
    return (
        "These are estimates, at list prices on an API key. Keep-warm changes no answer. A"
        f" router's figure takes {efficient} to need no more tokens, and says nothing of how well"
        f" {efficient} would have answered."
    )


def notes(comparison: Comparison) -> Iterator[str]:
    """Yield a paragraph for each thing that a reader of the table needs to know."""
    recorded = comparison.recorded
    yield from _keep_warm_notes(comparison)
    for option in comparison.routed:
        if option.total.over_budget_turns:
            yield (
                f"With {routed_name(option)}, your budget would have stopped"
                f" {counted(option.total.over_budget_turns, 'turn')}. Its cost includes them."
            )
    if recorded.estimated_turns:
        yield (
            f"The output of {counted(recorded.estimated_turns, 'turn')} is estimated from the"
            " length of the answer, since the transcript has no final count. Thinking that a"
            " transcript leaves out is not in that estimate."
        )
    if recorded.guessed_turns:
        yield (
            f"The transcripts name only a router for {counted(recorded.guessed_turns, 'turn')}."
            " As recorded, those are priced at the model that the router picks in this replay."
        )
    if recorded.head_start > NOTABLE_SHARE * recorded.parts.total:
        yield (
            "As recorded, first turns read a cache that earlier sessions had left, which saved"
            f" {dollars(recorded.head_start)}. The other rows start each session with an empty"
            " cache, so they are high beside that row."
        )
    totals = [each.total for each in comparison.alone.values()]
    totals += [each.total for each in comparison.routed]
    for model in sorted(recorded.unpriced.union(*(total.unpriced for total in totals))):
        name, entry = printable(model), comparison.config.models.get(public_id(model))
        if entry and entry.router:
            yield f"Some turns went through {name}, which is left out, so their cost is unknown."
        else:
            yield f'{name} has no price: set input_price and output_price under [catalog."{name}"].'
    if comparison.skipped_lines:
        yield f"Skipped lines, damaged or of no transcript: {comparison.skipped_lines:,}."


def _keep_warm_notes(comparison: Comparison) -> Iterator[str]:
    """Say where keep-warm does not apply and why, and what it costs to leave sessions open."""
    alone = next(iter(comparison.alone.values()))
    sums, sessions = alone.total.keep_warm, counted(comparison.recorded.sessions, "session")
    if not comparison.config.server.keep_warm:
        yield f"{NOT_KEPT[NotKept.TURNED_OFF]} So the routers' figures are without it."
    for reason, count in sums.not_kept.most_common():
        note = f"Keep-warm does little or nothing for {count:,} of {sessions}. {NOT_KEPT[reason]}"
        if reason is NotKept.LONG_LIFE:
            note += (
                " Claude Code uses that cache on a subscription. There you do not pay these"
                " dollars, and an `adaptive` router stays on"
                f" {model_name(alone.target)} while your limits have room."
            )
        yield note
    if round(sums.idle_cost, 2):
        yield (
            "Each session is taken to be left open after its last turn. If you close them at once,"
            f" {model_name(alone.target)} with keep-warm costs about {dollars(sums.idle_cost)}"
            " less."
        )


def cause_rows(recorded: Recorded) -> list[list[str]]:
    """Return the dollars, the cause and the number of misses for each cause, costliest first."""
    labels = BRIEFLY | {Cause.UNKNOWN: "a cause that a transcript does not show"}
    ranked = sorted(recorded.causes.items(), key=lambda item: -item[1].dollars)
    return [
        [dollars(rewrites.dollars), labels[cause], counted(rewrites.misses, "time")]
        for cause, rewrites in ranked
    ]


def as_text(comparison: Comparison, *, shows_turns: bool) -> Iterator[str]:
    """Yield the lines that `shunt replay` prints."""
    recorded = comparison.recorded
    for option in comparison.routed if shows_turns else ():
        yield from (printable(routed_name(option)), *_turn_table(option.rows), "")
    yield from (heading(recorded), "")
    yield from aligned(table(comparison), "<>>>><")
    if recorded.parts.total:
        yield from ("", "Where the money went, as recorded")
        misses = sum(rewrites.misses for rewrites in recorded.causes.values())
        yield from parts_lines(recorded.parts, rewrites=misses)
    if recorded.causes:
        yield from ("", "Why the cache was written again")
        yield from (f"  {line}" for line in aligned(cause_rows(recorded), "><>"))
    yield from note_lines([*notes(comparison), caveat(comparison)])


def _turn_table(rows: list[TurnRow]) -> Iterator[str]:
    """Yield a line for each turn, with its model and the reason for that."""
    cells = [["turn", "time", "agent", "model", "why", "cost", "results"]]
    for row in rows:
        entry = row.entry
        minutes, seconds = divmod(round(entry.at - rows[0].entry.at), 60)
        cells.append(
            [
                str(entry.n),
                f"{minutes}:{seconds:02}",
                entry.agent or "main",
                model_name(entry.backend or entry.target),
                words.reason(entry).brief,
                dollars(entry.cost, 4),
                row.calls,
            ]
        )
    return aligned(cells, ">><<<><")


def as_json(comparison: Comparison, *, shows_turns: bool) -> dict[str, object]:
    """Return what `--json` prints. `options` is the table, and `routers` leaves keep-warm out."""
    recorded = comparison.recorded
    routers = [
        _router_json(option, recorded.sessions, shows_turns=shows_turns)
        for option in comparison.routed
        if not option.is_paced
    ]
    return {
        "options": options(comparison),
        "routers": routers,
        "recorded_cost": recorded.cost,
        "keep_warm_cost": plus(recorded.cost, recorded.keep_warm.cost - recorded.keep_warm.spared),
        "parts": recorded.parts,
        "causes": recorded.causes,
        "estimated_turns": recorded.estimated_turns,
        "skipped_lines": comparison.skipped_lines,
        "notes": list(notes(comparison)),
    }


def _router_json(option: RouterOption, sessions: int, *, shows_turns: bool) -> dict[str, object]:
    """Return one element of `routers` in the JSON. Its costs leave keep-warm out."""
    total = option.total
    is_priced = total.plain_cost is not None and total.baseline is not None
    fields: dict[str, object] = {
        "model": option.model,
        "sessions": sessions,
        "turns": total.turns,
        "capable_turns": total.capable_turns,
        "flips": total.flips,
        "cost": total.plain_cost,
        "baseline_cost": total.baseline,
        "dearer_sessions": total.plainly_costlier_sessions if is_priced else None,
    }
    if shows_turns:
        fields["timeline"] = [
            asdict(row.entry) | {"cost": row.plain_cost, "calls": row.calls} for row in option.rows
        ]
    return fields
