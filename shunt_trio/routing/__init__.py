"""Which target serves a turn.

Nothing here does I/O. `dispatch` has the steps that all routers share. Each of the `routers` only
chooses, from tool `signals` or by `judging`, and what it remembers is in `state`. A router that
needs a judge is handed `Models` with which to call one.
"""
