"""The commands and their options."""

import argparse
from typing import NamedTuple, NoReturn

from event_recorder.errors import say
from event_recorder.stats.kernel import backend
from event_recorder.version import __version__

#: Checking a run takes far longer than listing it.
RUNS_CHECKED_BY_LIST = 20


class Option(NamedTuple):
    """An option of `run` that sets a variable."""

    flags: tuple[str, ...]
    #: None for a switch.
    metavar: str | None
    help: str
    #: What joins the values of an option that may be repeated.
    separator: str = ""


OPTIONS_OF_VARIABLES = {
    "IGNITE_DEV_DEBUG_DIR": Option(("--dir",), "FOLDER", "receives the run folder (default: ./ignite_debug)"),
    "IGNITE_DEV_DEBUG_RUN": Option(("--name", "--run"), "NAME", "the run folder's name"),
    "IGNITE_DEV_DEBUG_TAGS": Option(("--tags", "--tag"), "KEY=VALUE", "labels for list and compare", ","),
    "IGNITE_DEV_DEBUG_LEVEL": Option(("--level",), "LEVEL", "1, 2, 3, all, or channels such as data,grads"),
    "IGNITE_DEV_DEBUG_EVERY": Option(("--every",), "N", "auto, or: take tensor statistics on every Nth iteration"),
    "IGNITE_DEV_DEBUG_INSPECT": Option(("--inspect",), "RANGES", "look at each layer in these iterations", ","),
    "IGNITE_DEV_DEBUG_MAX_SIZE": Option(("--max-size",), "SIZE", "bound a process's disk use, such as 2GB"),
    "IGNITE_DEV_DEBUG_PRINT": Option(("--print",), "WHAT", "print live: trace, trace:all or progress[:N]", ","),
    "IGNITE_DEV_DEBUG_PRINT_ONLY": Option(("--print-only",), "SELECTION", "limit the live trace", ";"),
    "IGNITE_DEV_DEBUG_PRINT_STATE": Option(("--print-state",), "KEYS", "add these to the progress lines", ","),
    "IGNITE_DEV_DEBUG_SAVE": Option(("--save",), "WHEN", "incidents, for replay; or nonfinite, error, some iterations"),
    "IGNITE_DEV_DEBUG_ANOMALY": Option(("--anomaly",), "RANGES", "detect autograd anomalies in these iterations", ","),
    "IGNITE_DEV_DEBUG_PROFILE": Option(("--profile",), "RANGES", "run torch.profiler in these iterations", ","),
    "IGNITE_DEV_DEBUG_FAKE_DATA": Option(("--fake-data",), None, "feed the first batch over and over"),
    "IGNITE_DEV_DEBUG_DUMP_BEFORE": Option(("--dump-before",), "SELECTION", "dump the state before handlers", ";"),
    "IGNITE_DEV_DEBUG_DUMP_AFTER": Option(("--dump-after",), "SELECTION", "dump the state after handlers", ";"),
    "IGNITE_DEV_DEBUG_SKIP": Option(("--skip",), "SELECTION", "leave out handlers", ";"),
    "IGNITE_DEV_DEBUG_STOP_AFTER": Option(("--stop-after",), "SELECTION", "end the run after a handler", ";"),
    "IGNITE_DEV_DEBUG_STACKTRACE": Option(("--stacktrace",), None, "show every frame of a traceback"),
    "IGNITE_DEV_DEBUG_STRICT": Option(("--strict",), None, "raise on a fault of the recorder's own"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{message} (see {self.prog} --help)")
        self.exit(2)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="event-recorder",
        description="Look at what a PyTorch-Ignite run did. Record one with: IGNITE_DEV_DEBUG=1 python train.py",
        epilog="Exit status: 0 fine, 1 found a problem or a difference, 2 could not do the job.",
    )
    parser.add_argument("--version", action="version", version=f"{__version__} (statistics: {backend()})")
    parser.set_defaults(attempt="latest")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def bare_command(name: str, purpose: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=f"example:\n  event-recorder {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def command(name: str, purpose: str, example: str, *, paths: bool = True) -> argparse.ArgumentParser:
        """One that reads recordings."""
        sub = bare_command(name, purpose, example)
        if paths:
            sub.add_argument(
                "path", nargs="?", help="a run folder or a folder of runs (default: the newest run in ./ignite_debug)"
            )
        if name != "watch":
            sub.add_argument("--json", action="store_true", help="print JSON")
        if name not in ("list", "compact"):
            reused = "of a run whose name was reused (default: the latest)"
            sub.add_argument("--attempt", type=int, default=argparse.SUPPRESS, metavar="N", help=reused)
        return sub

    _add_launcher_options(
        bare_command("run", "record a program and print its findings", "--tag lr=0.1 -- python train.py --lr 0.1")
    )

    command("show", "summarise a run: engines, outcome, time, gradients, findings", "ignite_debug")

    listing = command("list", "list the runs in a folder with their results, newest first", "ignite_debug")
    listing.add_argument(
        "--check",
        action=argparse.BooleanOptionalAction,
        help=f"look for findings in every run, or in none (default: in the newest {RUNS_CHECKED_BY_LIST})",
    )

    check = command(
        "check", "say what is wrong with the training", "--ignore slow-data --ignore 'detached-graph:pooler.*'"
    )
    _add_gate_options(check, fail_on="the mildest severity that gives exit status 1 (default: warning)")
    check.add_argument("--explain", metavar="KIND", help="say what a kind of finding means, and check nothing")

    trace = command("trace", "print events, handlers and steps in order", "--engine trainer --iterations 1,50-52")
    trace.add_argument("--engine", help="only this engine (a name or glob)")
    trace.add_argument("--event", help="only this event")
    trace.add_argument("--handler", metavar="SELECTION", help="only these: [engine:]name-or-glob[@EVENT][#ranges];...")
    trace.add_argument("--iterations", metavar="RANGES", help="only these iterations of the outermost engine")
    trace.add_argument("--all", "--no-fold", action="store_true", help="do not fold iterations that repeat")
    trace.add_argument("--last", type=int, metavar="N", help="only the last N iterations of the outermost engine")
    trace.add_argument("-f", "--follow", action="store_true", help="go on printing rows until the run ends")

    command("watch", "follow a live run: progress, curves, incidents, findings and stalls", "ignite_debug")

    command("where", "say where each rank is, or was when it died", "ignite_debug")

    replay = command("replay", "run a saved incident's step again", "--iteration 276 -- python train.py")
    replay.usage = "%(prog)s [RUN] [options] -- COMMAND [ARGUMENT ...]"
    replay.add_argument("--engine", metavar="NAME", help="an incident of this engine")
    replay.add_argument(
        "--iteration", type=int, metavar="N", help="the incident at this iteration (default: the worst)"
    )
    replay.add_argument("--pdb", action="store_true", help="stop in the debugger at the start of the step")

    diff = command(
        "diff", "find the first point where two runs part", "ignite_debug/a ignite_debug/b --rtol 1e-5", paths=False
    )
    diff.add_argument("a", nargs="?", metavar="A", help="a run; or a folder of runs, to compare its two newest")
    diff.add_argument("b", nargs="?", metavar="B", help="the other run")
    diff.add_argument(
        "--ranks", type=int, nargs=2, metavar=("I", "J"), help="compare rank I of A with rank J of B, or of A"
    )
    diff.add_argument("--rtol", type=float, default=0.0, help="relative tolerance (default: 0)")
    diff.add_argument("--atol", type=float, default=0.0, help="absolute tolerance (default: 0)")
    aspects = "event, handler, batch, output, learning-rate, gradient, state or checkpoint"
    diff.add_argument("--ignore", action="append", default=[], metavar="WHAT", help=f"do not compare: {aspects}")

    graph = command("graph", "draw engines, handlers and the state between them", "-o workflow.svg")
    graph.add_argument(
        "-o", "--output", metavar="FILE", help="a .dot, .svg, .png or .pdf file (default: dot on stdout)"
    )

    report = command("report", "write one file about a run, to hand to a colleague or an assistant", "-o run.md")
    report.add_argument(
        "-o", "--output", metavar="FILE", default="report.html", help="a page, or a .md file (default: %(default)s)"
    )

    export = command("export", "write a timeline that Perfetto opens", "-o trace.json --iterations 100-120")
    export.add_argument("-o", "--output", metavar="FILE", default="trace.json", help="(default: %(default)s)")
    export.add_argument("--iterations", metavar="RANGES", help="only these iterations of the outermost engine")

    command("compact", "turn the journals of dead processes into Parquet", "ignite_debug")
    return parser


def parse(arguments: list[str]) -> argparse.Namespace:
    """argparse cannot tell `replay`'s optional run from the program that follows `--`."""
    if arguments[:1] != ["replay"]:
        return build_parser().parse_args(arguments)
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return build_parser().parse_args(arguments[:end], argparse.Namespace(program=arguments[end + 1 :]))


def _add_gate_options(parser: argparse.ArgumentParser, fail_on: str) -> None:
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="KIND[:GLOB]", help="leave out a kind, or some subjects"
    )
    parser.add_argument("--fail-on", metavar="error|warning", help=fail_on)
    parser.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="RUN",
        help="a good run to compare with, or a folder of them; may be repeated",
    )
    parser.add_argument(
        "--output-format",
        type=str.lower,
        choices=["full", "concise", "github"],
        help="concise is one line for each finding, and github is workflow annotations (default: full)",
    )


def _add_launcher_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as python train.py")
    _add_gate_options(
        parser,
        fail_on="exit with 1 if the program succeeds but has such a finding (default: the setting)",
    )
    group = parser.add_argument_group("recording", "Each sets the IGNITE_DEV_DEBUG_* variable of the same name.")
    for variable, option in OPTIONS_OF_VARIABLES.items():
        if option.metavar is None:
            group.add_argument(*option.flags, dest=variable, action="store_const", const="1", help=option.help)
        else:
            action = "append" if option.separator else "store"
            group.add_argument(*option.flags, dest=variable, action=action, metavar=option.metavar, help=option.help)
