"""What to try, and what to try next if that fails. Nothing here sends anything.

A turn is served by a *target*. A target has a chain of *backends*, and a backend may have a pool of
*accounts*. An *attempt* sends the turn to one backend with one account. `machine` gives the
attempts of a turn one at a time, and is told how each has ended:

    for attempt in attempts.of_turn(decision, tiers):
        attempts.ended(send(attempt))

After a failure it turns to the nearest thing that the failure does not concern: the same account
again, the next account, the next backend, and last the router's other tier. The rules for that
last step are in `tiers`, since a change of tier costs the prompt cache.

Two things outlive a turn. `cooldowns` is the one table of what has failed lately. `pools` knows
which account each session is on, and how near each account is to its limits.
"""
