"""The protocols that clients speak. Nothing here does I/O.

Each is one `Protocol` object, which says how to read a request and how to write its answer.
`protocol` has that interface, and `messages` Anthropic's Messages, which is also what the gateway
works in. `other_paths` and `relayed_responses` pass a request on to one backend, with no router.
The package `openai` translates Responses and Chat Completions, so that routers can serve them.
"""
