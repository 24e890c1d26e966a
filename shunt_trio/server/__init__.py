"""The running process.

`process` listens, and `connection` serves each `client_socket` in `http1` or `http2`. `app` picks
the endpoint, and `turn` is the one that matters. `gateway` holds what they share, and `reload`
swaps in an edited config.
`shutdown` decides when to stop, and `broken_config` stands in while no config can be loaded.
"""
