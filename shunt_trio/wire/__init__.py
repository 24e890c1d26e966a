"""The Messages protocol as bytes. Nothing here does I/O or knows of a config.

A request is 50 KB to 2 MB and grows with every turn, so it is never decoded whole. `rawjson` takes
JSON apart one level at a time, `message` is a read-only view of the little that routing needs, and
an edit rebuilds only the container that it changes. On the way back, `sse` cuts a stream into
frames and `monitor` looks into the few that matter.
"""
