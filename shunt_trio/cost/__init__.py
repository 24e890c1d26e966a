"""What a turn costs, and what the user can afford.

`prices` turns tokens into dollars, and `prompt_cache` knows which tokens a backend has cached.
`causes` says why a turn did not read them, and what that cost. `keep_warm` decides when to refresh
a cache during a pause, and `pauses` works out for how long that pays. `wallet` says who pays for a
turn. `subscription` keeps what answers have said of its limits. `allowances` are a subscription's
limits and the config's budgets.
"""
