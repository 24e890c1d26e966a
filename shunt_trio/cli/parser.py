"""Every verb and option, written once: `--help` and the manual page both come from here."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace

from shunt_trio import __version__
from shunt_trio.config.address import Address

_CONFIG = "the config file (default: $SHUNT_CONFIG, else ~/.config/shunt/shunt.toml)"
_BIND = "listen here, whatever the config says"


def _address(text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="shunt",
        description="A personal LLM gateway for Claude Code, which picks a capable or an"
        " efficient model for each turn.",
    )
    parser.add_argument("--version", action="version", version=f"shunt {__version__}")
    parser.add_argument("--config", metavar="PATH", help=_CONFIG)
    parser.add_argument("--bind", metavar="ADDR", type=_address, help=_BIND)
    parser.add_argument("--check", action="store_true", help="the same as `shunt check`")
    verbs = parser.add_subparsers(dest="verb", metavar="COMMAND")

    def verb(name: str, summary: str) -> ArgumentParser:
        added = verbs.add_parser(name, help=summary, description=summary)
        added.add_argument("--config", metavar="PATH", default=SUPPRESS, help=_CONFIG)
        return added

    run = verb("run", "serve until stopped (the default)")
    run.add_argument("--bind", metavar="ADDR", type=_address, default=SUPPRESS, help=_BIND)

    verb("check", "test the config, offline, and show where each id goes")

    replay = verb("replay", "estimate what each router would have cost on your past sessions")
    replay.add_argument(
        "paths",
        metavar="PATH",
        nargs="*",
        help="transcript files or folders (default: $CLAUDE_CONFIG_DIR/projects, else"
        " ~/.claude/projects)",
    )
    replay.add_argument(
        "--model", metavar="ID", action="append", help="only this router; repeatable"
    )
    replay.add_argument("--since", metavar="DAYS", type=float, help="only sessions this recent")
    replay.add_argument("--session", metavar="ID", help="show one session, turn by turn")
    replay.add_argument("--json", action="store_true", help="print JSON in place of the table")
    replay.add_argument("--html", metavar="FILE", help="also write a page of timelines")
    return parser


def parse(argv: list[str]) -> Namespace:
    arguments = build_parser().parse_args(argv)
    arguments.verb = "check" if arguments.check else arguments.verb or "run"
    return arguments
