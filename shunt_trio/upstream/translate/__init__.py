"""OpenAI's two protocols, Chat Completions and Responses. Nothing here does I/O.

Each has a `_request` module, which turns a Messages request into its own, and a `_stream` module,
whose `Translator` reads the reply. Translators dictate to one `Answer`, which decides where blocks
begin and end, and `events` writes those as Anthropic's frames. The other modules are what the two
protocols share, some of it with relayed models that are not Claude.
"""
