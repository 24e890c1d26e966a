"""OpenAI's Responses protocol."""

from shunt_trio.upstream.adapters.answer import Answer
from shunt_trio.upstream.adapters.base import Backend, Translation
from shunt_trio.upstream.adapters.names import CallIds
from shunt_trio.upstream.adapters.options import Flavor, flavor_of
from shunt_trio.upstream.adapters.responses.request import output_limit, responses_request
from shunt_trio.upstream.adapters.responses.stream import ResponsesReader
from shunt_trio.upstream.adapters.tools import Toolbox
from shunt_trio.wire.rawjson import encode_large
from shunt_trio.wire.request import Request

_BETA = (b"openai-beta", b"responses=experimental")


def translate(request: Request, backend: Backend) -> Translation:
    toolbox, ids = Toolbox(request), CallIds(backend.upstream, max_length=64)
    body = encode_large(responses_request(request, backend, toolbox, ids), request.size)
    reader = ResponsesReader(Answer(request, toolbox, ids, backend.upstream), output_limit(request))
    headers = [] if flavor_of(backend) is Flavor.XAI else [_BETA]
    return Translation("/responses", headers, body, reader)
