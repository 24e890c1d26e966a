"""`prefill_router` where there is no torch. `tests/prefill/` has the real thing."""

from shunt_trio.config import tables


def pretend_installed(monkeypatch, *, but=()):
    monkeypatch.setattr(tables, "find_spec", lambda module: module not in but)


class StandIn:
    """For the local model. `answer` is the chances, or a failure's cause. Set it any time."""

    def __init__(self, answer):
        self.answer, self.prompts = answer, []

    async def predict(self, prompt):
        self.prompts.append(prompt)
        return self.answer
