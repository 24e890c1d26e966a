"""Decides which target, a model id, serves each turn.

Nothing here does I/O. `dispatch` has the steps that all routers share. Each of the `routers` only
makes the choice, from the tool `signals` or by `judging`, and keeps what it remembers in `state`. A
router that needs a judge is handed a `Models` object with which to call one.
"""
