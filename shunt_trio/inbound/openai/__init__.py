"""OpenAI's two protocols as clients speak them to the gateway. Nothing here does I/O.

A Responses or Chat Completions request is translated into a Messages request when it arrives, and
from there on it is a turn like any other. Its answer is translated back on the way out.

| File | Job |
|---|---|
| `door` | Puts the others together: a client's request in, a Messages request and a writer out |
| `responses_request`, `chat_request` | Read one protocol's fields and history |
| `history`, `content`, `tools`, `options` | Build the parts of a Messages request, for both |
| `answer` | Follows a Messages answer, streamed or whole, block by block |
| `responses_answer`, `chat_answer`, `errors` | Write that answer, or an error, in one protocol |
| `reasoning`, `store` | Keep what the model must see again, but a Chat client cannot send back |

`upstream/translate` goes the other way, and lends its knowledge of names, schemas and errors.
"""
