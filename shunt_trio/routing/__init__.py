"""Which target serves a turn. Decisions do no I/O: a router is handed a way to ask a model."""
