"""The Messages protocol as bytes. Nothing here does I/O or knows of a config."""
