"""Puts recorded sessions through every option at once, and keeps the sums."""

import math
from collections.abc import Iterable

from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import ModelId, public_id
from shunt_trio.replay.options import ModelAlone, Tally, routed_options
from shunt_trio.replay.recorded import AsRecorded, Recorded
from shunt_trio.replay.requests import RecordedTurn


class Comparison:
    """Prices sessions as recorded, on each router's capable model alone, and under each router."""

    def __init__(self, config: Config, models: list[ModelId], *, keeps_rows: bool = False) -> None:
        """Compare the routers `models`. With `keeps_rows`, each keeps its last session's turns."""
        self.config = config
        self.recorded = Recorded()
        self.routed = routed_options(config, models)
        capable_targets = dict.fromkeys(option.tiers.capable for option in self.routed)
        self.alone = {target: ModelAlone(config, target) for target in capable_targets}
        self.skipped_lines = 0
        self._as_recorded = AsRecorded(config)
        self._keeps_rows = keeps_rows

    async def add_session(
        self, turns: Iterable[RecordedTurn], since: float = -math.inf
    ) -> list[Tally] | None:
        """Replay one session, and return its sums under each of `routed`.

        A session that has no turn from the Unix time `since` on is left out, and gives None.
        """
        for option in self.routed:
            option.begin_session()
        for turn in turns:
            await self._take(turn)
        recorded = self._as_recorded.end_session()
        alone = [option.end_session() for option in self.alone.values()]
        routed = [option.end_session() for option in self.routed]
        if not recorded.turns or recorded.last_at < since:
            return None
        self.recorded.add(recorded)
        totals = [option.total for option in self.alone.values()]
        totals += [option.total for option in self.routed]
        for total, session in zip(totals, alone + routed, strict=True):
            total.add_session(session)
        return routed

    async def _take(self, turn: RecordedTurn) -> None:
        """Give one turn to every option."""
        baselines = {target: option.take(turn) for target, option in self.alone.items()}
        answerer, named = turn.model, public_id(turn.model)
        for option in self.routed:
            baseline = baselines[option.tiers.capable]
            chosen = await option.take(turn, baseline, keeps_row=self._keeps_rows)
            # A turn that went through a gateway names only the router, so its choice stands in.
            if option.model == named and not option.is_paced:
                answerer = chosen
        self._as_recorded.take(turn, answerer)
