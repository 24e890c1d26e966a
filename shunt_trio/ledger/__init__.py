"""What happened, and what it cost.

A `record` is all that is known of a finished turn. It is boiled down to a `row`, which has no text
of the conversation. `sessions` adds rows up in memory, for the status line and the page, and
`store` keeps them in SQLite, from which the sums are rebuilt at a start.
"""
