"""OpenAI's two protocols as clients speak them to the gateway. Nothing here does I/O.

A Responses or Chat Completions request is translated into a Messages request when it arrives, and
from there on it is a turn like any other. Its answer is translated back on the way out.

| File | Job |
|---|---|
| `protocols` | Turns a request into a Messages request and a writer, with the files below |
| `responses_request`, `chat_request` | Read one protocol's fields and history |
| `history`, `content`, `tools`, `options` | Build the parts of a Messages request, for both |
| `answer` | Follows a Messages answer, streamed or whole, block by block |
| `responses_answer`, `chat_answer`, `errors` | Write that answer, or an error, in one protocol |
| `reasoning` | Keeps what the model must see again, but a Chat client cannot send back |
| `sized_cache` | Holds those blocks, and translated histories, within a limit |

`upstream/translate` goes the other way, and lends its knowledge of names, schemas and errors.
"""
