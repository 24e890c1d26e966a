"""Every verb and option, written once: `--help` and the manual page both come from here."""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace

from shunt_trio import __version__
from shunt_trio.config.address import Address
from shunt_trio.config.plan import ACCOUNT_NAME, DEFAULT_LOGIN, PLAN
from shunt_trio.text import parse_duration, period_start

_CONFIG = "the config file (default: $SHUNT_CONFIG, else ~/.config/shunt/shunt.toml)"
_BIND = "the gateway's address, whatever the config says"
_SHARED_OPTIONS = ("--config", "--bind")


def _address(text: str) -> Address:
    """Parse the address that `--bind` is given. Raises `ArgumentTypeError` for a bad one."""
    try:
        return Address.parse(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _seconds(text: str) -> float:
    """Return the seconds in an argument such as `30m`. Raises `ArgumentTypeError` for a bad one."""
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _period(text: str) -> float:
    """Return the Unix time at which a period such as `today` or `7d` began.

    Raises `ArgumentTypeError` for any other text.
    """
    try:
        return period_start(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _period_or_days(text: str) -> float:
    """Return the Unix time at which a period began. A bare number counts as days."""
    try:
        return _period(f"{float(text):f}d")
    except ValueError:
        return _period(text)


def _account(text: str) -> str:
    """Return `text` if it is a valid name for an account, or else raise `ArgumentTypeError`."""
    if not re.fullmatch(ACCOUNT_NAME, text):
        raise ArgumentTypeError("expected up to 64 of a-z, 0-9 and -")
    return text


def build_parser() -> ArgumentParser:
    """Return the parser for `shunt`, with every verb, option and help text."""
    parser = ArgumentParser(
        prog="shunt",
        description="A personal LLM gateway for Claude Code, which picks a capable or an"
        " efficient model for each turn.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"shunt {__version__}")
    parser.add_argument("--config", metavar="PATH", help=_CONFIG)
    parser.add_argument("--bind", metavar="ADDR", type=_address, help=_BIND)
    parser.add_argument("--check", action="store_true", help="the same as `shunt check`")
    verbs = parser.add_subparsers(dest="verb", metavar="COMMAND")

    def verb(name: str, summary: str, more: str = "", *, binds: bool = False) -> ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {more}".strip()
        added = verbs.add_parser(name, help=summary, description=description, allow_abbrev=False)
        added.add_argument("--config", metavar="PATH", default=SUPPRESS, help=_CONFIG)
        if binds:
            added.add_argument(
                "--bind", metavar="ADDR", type=_address, default=SUPPRESS, help=_BIND
            )
        return added

    verb("run", "serve in this terminal until stopped (the default)", binds=True)
    verb(
        "stop",
        "stop the gateway, and return when its port is free",
        "Running turns get `shutdown_timeout_seconds` to finish. Under systemd, the socket unit"
        " is stopped too.",
        binds=True,
    )
    restart = verb(
        "restart",
        "replace the gateway with this version, when no turn is running",
        "New turns are served while it waits. If no gateway is running, one is started, unless"
        " `auto_start` is off or --bind is given.",
        binds=True,
    )
    restart.add_argument(
        "--now",
        action="store_true",
        help="do not wait; running turns end with an error that tells the client to try again",
    )
    log = verb("log", "show the end of the gateway's log", binds=True)
    log.add_argument("-f", "--follow", action="store_true", help="go on showing new lines")
    verb("check", "test the config, offline, and show where each id goes")

    init = verb("init", "write a commented config to start from")
    init.add_argument(
        "--upstream",
        metavar="PRESET",
        action="append",
        default=[],
        help="also route to this provider, such as openai or ollama; repeatable. If it takes a"
        " key, shunt.env gets a line for that key and a token that guards it",
    )
    init.add_argument(
        "--force",
        action="store_true",
        help="replace a config that exists; shunt.env keeps all its lines",
    )

    login = verb(
        "login",
        "sign in with ChatGPT, so that its plan can serve turns",
        "It prints an address for a browser, which may be on another machine. A running gateway"
        " uses the login from its next turn, and keeps it fresh.",
    )
    logout = verb("logout", "revoke a login's tokens, and remove them from this machine")
    for each in (login, logout):
        each.add_argument(
            "provider",
            metavar="PROVIDER",
            nargs="?",
            default=PLAN,
            help=f"the plan; there is only {PLAN}",
        )
        each.add_argument(
            "--name",
            type=_account,
            default=DEFAULT_LOGIN,
            help=f"a name for this login, if you have several (default: {DEFAULT_LOGIN})",
        )
    login.add_argument(
        "--issuer",
        metavar="URL",
        help="for tests: sign in at this address on loopback, and not at OpenAI",
    )

    env = verb(
        "env",
        "print what points Claude Code at the gateway",
        "For a shell, that is some variables and a function `claude`, which runs"
        " `shunt claude --plain`.",
        binds=True,
    )
    env.add_argument(
        "--shell",
        choices=("sh", "fish", "json"),
        default="sh",
        help="the syntax (default: sh); json is for Claude Code's settings.json",
    )

    claude = verb(
        "claude",
        "start Claude Code through the gateway",
        "If no gateway is running, one is started in the background."
        " A new session is on the config's first router, and a resumed one keeps its model. Claude"
        " Code treats each router as it would its capable model, runs background jobs on a cheap"
        " model, and adds the gateway's hooks and status line to your own. These settings"
        " are merged with your `--settings` into a private file in ~/.cache/shunt.",
        binds=True,
    )
    claude.add_argument(
        "--plain",
        action="store_true",
        help="start as plain `claude` would: on your usual model, and even if no gateway answers",
    )
    claude.add_argument("args", metavar="ARG", nargs="*", help="arguments for claude")

    for name, agent in (("codex", "Codex CLI"), ("opencode", "opencode")):
        launcher = verb(
            name,
            f"start {agent} through the gateway",
            "It starts on the config's first router, and none of its files is changed. If"
            " ANTHROPIC_API_KEY is set, that key goes to upstreams that have none of their own.",
            binds=True,
        )
        launcher.add_argument("args", metavar="ARG", nargs="*", help=f"arguments for {name}")

    status = verb(
        "status", "show the gateway's config, your limits and your recent sessions", binds=True
    )
    status.add_argument("--json", action="store_true", help="print JSON in place of the table")

    pin = verb(
        "pin",
        "keep a session or a project on one tier, or hand it back to its router",
        "A session's pin covers its sub-agents, and ends with `auto`, at its time, or after a"
        " day without a turn. Inside Claude Code, type `!shunt pin capable`.",
        binds=True,
    )
    pin.add_argument(
        "tier",
        choices=("capable", "efficient", "auto"),
        help="`capable` is the stronger model, `efficient` the cheaper one, and `auto` removes the"
        " pin",
    )
    pin.add_argument(
        "session",
        metavar="SESSION",
        nargs="?",
        default="",
        help="the session's project, or the start of its id (default: $CLAUDE_CODE_SESSION_ID,"
        " else the one recent session of this folder)",
    )
    pin.add_argument(
        "--for",
        dest="seconds",
        metavar="TIME",
        type=_seconds,
        help="remove the pin after this long, such as 30m, 2h or 1d",
    )
    pin.add_argument(
        "--project",
        action="store_true",
        help="set the tier for every session in this folder or below it, until it is changed",
    )

    usage = verb(
        "usage",
        "show what has been spent, from the ledger",
        "No gateway need be running. Dollars paid with keys and subscription use, at list prices,"
        " are never added together.",
    )
    usage.add_argument(
        "--since",
        metavar="TIME",
        type=_period,
        default="7d",
        help="the period to show: `today`, or a length of time such as 12h (default: 7d)",
    )
    usage.add_argument(
        "--by",
        choices=("day", "project", "model", "session", "cause"),
        default="day",
        help="how to group the turns (default: day); `cause` shows what the money was spent on",
    )
    usage.add_argument("--json", action="store_true", help="print JSON in place of the table")

    why = verb(
        "why",
        "show where a session's money went, with its cache misses and failed turns",
        "No gateway need be running, but only a running one knows the text of a provider's errors."
        " Inside Claude Code, type `!shunt why`.",
        binds=True,
    )
    why.add_argument(
        "session",
        metavar="SESSION",
        nargs="?",
        default="",
        help="the session's project, or the start of its id (default: $CLAUDE_CODE_SESSION_ID,"
        " else this folder's session that is in use, else its latest)",
    )
    why.add_argument("--json", action="store_true", help="print JSON, with every turn")

    capture = verb(
        "capture",
        "save the next turns as files: what came in, what was sent, and the answers",
        "The files hold your prompts, and only you can read them. They hold no credential. Side"
        " requests, such as titles, are saved too, but are not counted as turns.",
        binds=True,
    )
    capture.add_argument("folder", metavar="FOLDER", help="a folder to create for the files")
    capture.add_argument(
        "session",
        metavar="SESSION",
        nargs="?",
        default="",
        help="the session's project, or the start of its id (default: any session)",
    )
    capture.add_argument(
        "--turns", metavar="N", type=int, default=1, help="how many turns to wait for (default: 1)"
    )

    service = verb(
        "service",
        "write or remove the systemd user units",
        "It prints the commands to run next.",
        binds=True,
    )
    service.add_argument(
        "action", choices=("install", "uninstall"), help="write the units, or remove them"
    )
    service.add_argument(
        "--force",
        action="store_true",
        help="replace units that exist, or remove ones that shunt did not write",
    )

    replay = verb("replay", "estimate, from your past sessions, what to run and what it will cost")
    replay.add_argument(
        "paths",
        metavar="PATH",
        nargs="*",
        help="transcript files or folders (default: $CLAUDE_CONFIG_DIR/projects, else"
        " ~/.claude/projects)",
    )
    replay.add_argument(
        "--model",
        metavar="ID",
        action="append",
        help="replay only this router; may be given more than once",
    )
    replay.add_argument(
        "--since",
        metavar="TIME",
        type=_period_or_days,
        help="only sessions this recent: `today`, a time such as 12h, or a number of days",
    )
    replay.add_argument("--session", metavar="ID", help="show one session, turn by turn")
    replay.add_argument("--json", action="store_true", help="print JSON in place of the table")
    replay.add_argument(
        "--html", metavar="FILE", help="also write a web page with each session's timeline"
    )
    return parser


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Split the arguments into ours and the agent's, which argparse must not see."""

    def past_our_options(at: int) -> int:
        while at < len(argv) and argv[at].partition("=")[0] in (*_SHARED_OPTIONS, "--plain"):
            at += 2 if argv[at] in _SHARED_OPTIONS else 1
        return at

    verb = past_our_options(0)
    end = past_our_options(verb + 1)
    ours, theirs = argv[:end], argv[end:]
    is_launcher = argv[verb : verb + 1] in (["claude"], ["codex"], ["opencode"])
    if not is_launcher or theirs in (["-h"], ["--help"]):
        return argv, []
    return ours, theirs[1:] if theirs[:1] == ["--"] else theirs


def parse(argv: list[str]) -> Namespace:
    """Parse a command line. In the result, `verb` is always set, and `args` are for the agent."""
    ours, theirs = _split(argv)
    arguments = build_parser().parse_args(ours)
    arguments.verb = "check" if arguments.check else arguments.verb or "run"
    arguments.args = theirs
    return arguments
