"""Comparing the gateway's store with the soak's books: each turn, and each call, token for token.

| A call that | Must have, in the store |
|---|---|
| Was answered whole | One bill: same session, upstream, model, account, payer and tokens |
| Broke off after reporting its prompt | One bill, with that prompt |
| Broke off before that, or whose client left | At most one: as reported, or else an estimate |
| Was refused | None that has any tokens |

No bill may be left over, and each has the dollars of its tokens. Each turn has one row; one that
its client left before any upstream or answer knew of it may have none. What ended in the last
`KILL_SECONDS` before a kill may be missing, but may not be wrong.
"""

import heapq
import math
import sqlite3
from collections import defaultdict
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from tests.soak.books import KILL_SECONDS, Call, Fate, Line, Sent, Tokens

_ROWS = """
SELECT session, id, is_refresh, paid, subscription, purpose, dollars,
    upstream, bills.model, account, payer, input, cache_read, cache_creation, output
FROM turns LEFT JOIN bills ON turn = id AND purpose != 'baseline' ORDER BY session, id
"""


class _Bill(NamedTuple):
    line: Line
    tokens: Tokens


class Audit:
    def __init__(self, kills, findings):
        self.turns = 0  # in the store
        self.stored_dollars = 0.0
        self.longest_loss = 0.0  # in seconds before a kill
        self._kills, self._findings = kills, findings

    def run(self, books, store_path):
        with closing(sqlite3.connect(store_path)) as store:
            if (damage := store.execute("PRAGMA integrity_check").fetchall()) != [("ok",)]:
                self._findings.fault("the store is damaged", damage)
            stored = ((key, [*rows]) for key, rows in groupby(store.execute(_ROWS), itemgetter(0)))
            merged = heapq.merge(books.by_session(), stored, key=itemgetter(0))
            for session, parts in groupby(merged, itemgetter(0)):
                kinds = defaultdict(list)
                for entry in (entry for _, entries in parts for entry in entries):
                    kinds[type(entry)].append(entry)
                self._check_session(session.hex(), kinds[Sent], kinds[Call], kinds[tuple])
        return self

    def _check_session(self, session, sent, calls, rows):
        turns, bills = self._read(rows)
        sent = {each.turn: each for each in sent}
        called = {call.turn for call in calls}
        for call in calls:
            if not call.line.is_refresh:  # the gateway may get to a turn after its client has left
                sent[call.turn].ended = max(sent[call.turn].ended, call.at)
        known = [each for each in sent.values() if each.was_answered or each.turn in called]
        safe = sum(self._before_kill(each.began, each.ended) is None for each in known)
        if not safe <= turns <= len(sent):
            example = f"{turns} of session {session}, which had {safe} to {len(sent)}"
            self._findings.fault("the store has the wrong number of turns", example)
        self._match([call for call in calls if call.fate is not Fate.REFUSED], bills, sent)

    def _read(self, rows):
        """The number of turns, and the bills that have tokens. It checks their dollars."""
        turns, bills = 0, []
        for (is_refresh, paid, used), group in (
            (key[1:], group) for key, group in groupby(rows, itemgetter(1, 2, 3, 4))
        ):
            turns += not is_refresh
            sums = defaultdict(float)
            for row in group:
                (purpose, dollars), tokens = row[5:7], Tokens(*row[11:])
                if any(tokens):
                    bills.append(bill := _Bill(Line(*row[7:11], purpose == "refresh"), tokens))
                    self._findings.count(f"bills for: {purpose}")
                    self._check_dollars(dollars, tokens.dollars(bill.line.model), bill)
                    sums[bill.line.payer] += dollars or 0
            self._check_dollars(paid, sums["key"], row)
            self._check_dollars(used, sums["subscription"], row)
            self.stored_dollars += paid + used
        self.turns += turns
        return turns, bills

    def _check_dollars(self, stored, right, where):
        if stored is None or not math.isclose(stored, right, abs_tol=1e-12):
            self._findings.fault(
                "the store has the wrong dollars", f"{stored}, not {right}: {where}"
            )

    def _match(self, calls, bills, sent):
        """The closest fits go first, so that an estimate never takes the place of a report."""
        count, fault = self._findings.count, self._findings.fault

        def was_left(call):
            return not call.line.is_refresh and sent[call.turn].was_left

        def take(call, fits):
            bill = next((b for b in bills if b.line == call.line and fits(b.tokens, call)), None)
            if bill:
                bills.remove(bill)
            return bill

        rest = [call for call in calls if not (call.fate is Fate.WHOLE and take(call, _is_exact))]
        count("calls stored to the token", len(calls) - len(rest))
        calls, rest = rest, []
        for call in calls:
            if (call.fate is not Fate.WHOLE or was_left(call)) and take(call, _has_its_prompt):
                count("interrupted calls stored with their prompt")
            else:
                rest.append(call)
        for call in rest:
            turn = sent[call.turn]
            span = (call.at, call.at) if call.line.is_refresh else (turn.began, turn.ended)
            if call.fate is Fate.SPOILED or was_left(call):
                how = "with an estimate" if take(call, _is_an_estimate) else "with nothing"
                count(f"interrupted calls stored {how}")
            elif (seconds := self._before_kill(*span)) is not None:
                count("calls lost to a kill")
                self.longest_loss = max(self.longest_loss, seconds)
            else:
                what = "refresh" if call.line.is_refresh else "call"
                fault(f"a {what} is not in the store as the mock billed it", call)
        for bill in bills:
            fault("the store has a bill that no mock made", bill)

    def _before_kill(self, began, ended):
        """How long before a kill it ended, if that excuses its loss."""
        near = (at for at, dead in self._kills if began < dead and ended > at - KILL_SECONDS)
        return next((max(at - ended, 0) for at in near), None)


def _is_exact(tokens, call):
    return tokens == call.tokens


def _has_its_prompt(tokens, call):
    return tokens[:3] == call.tokens[:3] and tokens.output <= call.tokens.output


def _is_an_estimate(tokens, call):
    """The mocks' figures are made up, so it is held only against the request's size."""
    return sum(tokens[:3]) <= call.request_bytes and tokens.output <= call.tokens.output
