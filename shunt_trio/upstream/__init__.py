"""Getting an answer from a target: its chain, keys, transport and protocol."""
