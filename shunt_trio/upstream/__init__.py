"""Getting an answer from a target.

A target resolves to a *chain* of backends, which `chain` tries in order. For each, `call` shapes
the request: `fit` and `history` for an upstream that speaks Messages, `translate` for one that
does not. `accounts` picks the key and `credentials` the headers. Whatever comes back, `reply` makes
it a Messages answer, and `stamps` marks one that was relayed from a model other than Claude.
"""
