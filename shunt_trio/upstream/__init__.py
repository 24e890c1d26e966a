"""Making one attempt to get an answer from a backend.

`call` has what is asked, and `sender` sends it. On the way, `apis` shapes the request: with `fit`
and `history` for an upstream that speaks Messages, and with `translate` for one that does not.
`accounts` lists an upstream's keys or logins, `plan` gives a login's token, and `credentials` the
headers. `reply` reads what comes back, and `stamps` marks an answer that was relayed from a model
other than Claude. If there is no answer, `failures` says why. `websocket` carries a turn to a
Responses upstream without sending the conversation again.

Which backend and account to try, and what to try next, is decided in the package `attempts`.
"""
