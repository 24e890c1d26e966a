"""What happened, and what it cost.

When a turn ends, `record` boils all that is known of it down to one of the `rows`, which has no
text of the conversation. What may quote a request stays in memory, in `private`.

| File | Job |
|---|---|
| `sessions` | Adds rows up in memory, for budgets, the status line and the page |
| `store` | Keeps rows in SQLite, and rebuilds those sums at a start |
| `database`, `formats` | The file under the store: its tables, its migrations and its troubles |
| `queries` | Reads what a period or a session spent, for `shunt usage` and `shunt why` |
| `limit_use` | Shares each rise of a subscription's window among sessions |
| `finding` | Finds the session that a user means |
"""
