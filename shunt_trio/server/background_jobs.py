"""Keeping a session's background jobs, such as titles and prompt hooks, where its turns go.

Those jobs hold the conversation's text. `shunt claude` chooses their model when the client starts,
but a session may turn out to be on another model: it was resumed, or the user typed `/model`. So
the launcher names its choice in a header, and the gateway makes the choice again for each job. A
background model that the user chose is not named there, and is left alone.
"""

from shunt_trio.config.offer import BACKGROUND_HEADER, RESUMED, background_model, is_right_for_all
from shunt_trio.config.resolved import Config
from shunt_trio.ledger.sessions import Ledger
from shunt_trio.wire.headers import Headers, find
from shunt_trio.wire.hints import AUXILIARY, Hints
from shunt_trio.wire.response import ApiError


def model_to_serve(
    asked: str, hints: Hints, headers: Headers, config: Config, ledger: Ledger
) -> str:
    """Return the model id for a request: the one it `asked` for, unless it is a background job.

    Raises `ApiError` for a job of a resumed session whose model the gateway does not know yet, if
    the job might reach a provider that the session does not use.
    """
    if hints.request_class != AUXILIARY:
        return asked
    named = find(headers, BACKGROUND_HEADER.encode()).decode(errors="replace")
    if asked != named.removesuffix(RESUMED):
        return asked
    session = ledger.sessions.get(hints.session)
    if session and session.model:
        return background_model(config, session.model) or session.model
    if named.endswith(RESUMED) and not is_right_for_all(config, asked):
        why = "the model of this resumed session is not known yet, so its background job was not"
        raise ApiError(403, f"{why} sent to any provider; resume with --model to name it")
    return asked
