"""The table of coding agents other than Claude Code, and how to read what each one sends.

Claude Code says in headers what each request is for, and flags a tool call that failed. Other
agents say less, so a row also holds the fixed wording by which their requests can be understood.
The patterns are matched against the start of a JSON string, still escaped and with its quote.
"""

import re
from collections.abc import Callable

from msgspec import Raw, Struct

TextTest = Callable[[Raw], object]


def _opening(*patterns: str) -> TextTest:
    """Return a test of whether a JSON string starts with a match of one of `patterns`."""
    alternatives = "|".join(patterns) or "(?!)"
    return re.compile(f'"(?:{alternatives})'.encode()).match


_NEVER = _opening()


class Client(Struct, frozen=True):
    """One agent's habits. The defaults describe a client of which nothing is known."""

    name: str

    # Headers.
    session_header: bytes = b""
    parent_header: bytes = b""  # holds the main session, if a sub-agent has a session of its own
    agent_type_header: bytes = b""  # only a sub-agent sends it
    agent_header: bytes = b""  # tells sub-agents apart, if they share their parent's session
    metadata_header: bytes = b""  # holds JSON that says what the request is for

    # Finds the project's folder, as group 1, in the JSON of the history's opening messages.
    folder: re.Pattern[bytes] = re.compile(b"(?!)")

    # The system prompts of side requests.
    asks_for_title: TextTest = _NEVER
    asks_for_summary: TextTest = _NEVER

    # What the client adds to the history when the user changes mode.
    enters_plan_mode: TextTest = _NEVER
    leaves_plan_mode: TextTest = _NEVER

    # Tool results. A call that the user refused has not failed, whatever else its result says.
    is_failure: TextTest = _NEVER
    is_refusal: TextTest = _NEVER
    is_silent_exit_1: TextTest = _NEVER  # which is how `grep` says that nothing matched
    introduces_result_media: TextTest = _NEVER  # a user message that only carries a result's images

    # Tools, where their names differ from Claude Code's by more than case. Spaces part names.
    reads: str = ""
    edits: str = ""
    plans: str = ""


_PATH = rb'((?:[^"\\]|\\[^n]){1,4096}?)'
# A search is quick only if its pattern starts with fixed text, so the test for an escaped quote
# comes after this.
_CODEX_SETTING = b'"<environment_context>'
_CODEX_EXIT = r"(?:Chunk ID: \w+\\n)?Wall time: [\d.]+ seconds\\nProcess exited with code "

CODEX = Client(
    "Codex CLI",
    session_header=b"session-id",
    agent_type_header=b"x-openai-subagent",
    agent_header=b"thread-id",
    metadata_header=b"x-codex-turn-metadata",
    folder=re.compile(rb"%b(?<!\\%b)\\n *<cwd>%b</cwd>" % (_CODEX_SETTING, _CODEX_SETTING, _PATH)),
    enters_plan_mode=_opening(r"<collaboration_mode># Plan Mode"),
    leaves_plan_mode=_opening(r"<collaboration_mode>"),
    is_failure=_opening(
        _CODEX_EXIT + r"-?[1-9]",
        r"Exit code: -?[1-9]",
        r"apply_patch verification failed",
        r"unsupported (?:custom tool )?call: ",
        r"failed to parse function arguments",
        r"(?:exec_command|write_stdin) failed: ",
    ),
    is_refusal=_opening(r"exec_command failed: .{0,40}Rejected\("),
    is_silent_exit_1=_opening(_CODEX_EXIT + r'1\\n(?:Original token count: 0\\n)?Output:\\n"'),
    reads="view_image read_mcp_resource list_mcp_resources",
    edits="apply_patch",
    plans="update_plan multi_agent_v1__spawn_agent",
)

OPENCODE_REFUSALS = (
    "The user rejected permission to use this specific tool call",
    "The user has specified a rule which prevents you",
)

OPENCODE = Client(
    "opencode",
    session_header=b"x-opencode-session-id",
    parent_header=b"x-parent-session-id",
    folder=re.compile(rb"<env>\\n *Working directory: %b\\n" % _PATH),
    asks_for_title=_opening("You are a title generator"),
    asks_for_summary=_opening("You are a context summarization agent"),
    enters_plan_mode=_opening(r"<system-reminder>\\n(?:# Plan Mode|Plan mode is active)"),
    leaves_plan_mode=_opening(r"<system-reminder>\\nYour operational mode has changed from plan"),
    is_failure=_opening(
        r"Could not find oldString in the file",
        r"Found multiple matches for oldString",
        r"File not found: ",
        r"The \S+ tool was called with invalid arguments",
        r"The arguments provided to the tool are invalid",
        r"apply_patch verification failed",
    ),
    is_refusal=_opening(*OPENCODE_REFUSALS),
    introduces_result_media=_opening(r"Attached \S+ from tool result"),
    edits="apply_patch",
)

OTHER = Client("other")

CLIENTS = (CODEX, OPENCODE, OTHER)
