"""What a turn costs, and what the user can afford.

`prices` turns tokens into dollars, and `prompt_cache` knows which tokens a backend has cached.
`allowances` are a subscription's limits and the config's budgets. `pauses` works out how long it
pays to keep a cache warm.
"""
