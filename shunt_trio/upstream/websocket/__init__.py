"""OpenAI's Responses API over a WebSocket, where a turn sends only its new items.

The server remembers the latest response of each connection. So a conversation keeps one socket,
and a turn that merely adds to that response names it in `previous_response_id`.

`continuation` decides what a turn must send, and `events` reads the messages that come back.
Neither does I/O. `pool` keeps the sockets between turns, and `exchange` sends one frame on one of
them. `client` puts these together, and gives the same `Incoming` as a call over HTTP, so the rest
of the gateway sees no difference.
"""
