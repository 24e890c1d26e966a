"""The local model of `prefill_router`.

An `encoder`, which is a language model from Hugging Face, turns a prompt into vectors. The user's
`checkpoint` turns those into each target's chance of success. `predictors` loads the pair for each
entry of a config and runs it, on threads and within deadlines.

The first two need the extra `prefill`, and are imported only if a config has such a router. Their
`ConfigError`s name a key of that router's table.
"""

THREAD_NAME = "prefill"  # of each thread while it is inside torch, so that an exit can tell
