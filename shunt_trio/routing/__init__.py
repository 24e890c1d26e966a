"""Which target serves a turn.

Nothing here does I/O. `dispatch` takes a turn through the steps that all routers share, and is
handed a `Delivery` with which to call models: the network in the server, a simulation in replay.
Each of the `routers` only chooses, from tool `signals` or by `judging`, and what it remembers is in
`state`.
"""
