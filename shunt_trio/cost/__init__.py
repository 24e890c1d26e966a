"""What a turn costs.

`prices` turns tokens into dollars, and `prompt_cache` knows which tokens a backend has cached.
"""
