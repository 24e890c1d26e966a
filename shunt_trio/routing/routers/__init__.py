"""One file for each router, named as its `type` is. `subagents` is the overlay."""
