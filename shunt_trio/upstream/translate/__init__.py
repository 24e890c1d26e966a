"""Translates Messages requests into Chat Completions or Responses, and the answers back.

Nothing here does I/O. Each protocol has a `_request` module, which builds the upstream's request,
and a `_stream` module, whose `Translator` reads the upstream's stream. A translator tells an
`AnswerBuilder` what it has read. The builder decides where content blocks begin and end, and
`events` writes the blocks as Anthropic's events. The other modules hold what the two protocols
share. Some of them also serve models that speak Messages but are not Claude.

Beside what docs/providers.md lists, a translation makes these changes:

- Reasoning is also taken from `<think>` tags. Its signature (`shunt1.…`) holds what must come back,
  such as `phase` or `extra_content`.
- Tool names and call ids are made legal for each side, and restored.
- Later `system` messages get the role `developer` for OpenAI, and are the user's text elsewhere.
  Other providers' blocks become text.
- Structured output is `json_schema`, or else `json_object` with the schema in the prompt.
- Stop sequences are matched in the gateway, which then hangs up.
- A GPT model that takes no tools on Chat, such as `gpt-6-astra`, is asked over Responses.
- A 422 becomes 400, and a 404 becomes 502. An ending for an unknown reason is an error.
- The client's billing line, `cache_control`, `context_management`, `top_k`, the advisor tool, a
  result's `is_error` and unknown fields are not sent.
"""
