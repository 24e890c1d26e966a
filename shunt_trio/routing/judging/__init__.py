"""Asking a model for a decision.

`judge` makes the call, within its bounds. `judge_input` is what the judge reads of a conversation,
`verdicts` finds the verdict in its reply, and `verdict_cache` keeps that for later turns.
`capability` is the one question that several routers ask.
"""
