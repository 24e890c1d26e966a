"""OpenAI's Chat Completions protocol, which most local servers speak too."""

from shunt_trio.upstream.adapters.answer import Answer
from shunt_trio.upstream.adapters.base import Backend, Translation
from shunt_trio.upstream.adapters.chat.request import chat_request
from shunt_trio.upstream.adapters.chat.stream import ChatReader
from shunt_trio.upstream.adapters.names import CallIds
from shunt_trio.upstream.adapters.tools import Toolbox
from shunt_trio.wire.rawjson import encode_large
from shunt_trio.wire.request import Request


def translate(request: Request, backend: Backend) -> Translation:
    toolbox, ids = Toolbox(request), CallIds(backend.upstream, max_length=40)
    body = encode_large(chat_request(request, backend, toolbox, ids), request.size)
    reader = ChatReader(Answer(request, toolbox, ids, backend.upstream))
    return Translation("/chat/completions", [], body, reader)
