"""The `pinfold` command. Each command's module is imported only when it runs, which keeps start-up short."""

import io
import pkgutil
import sys
from collections.abc import Container

import typer

COMMANDS = {
    "run": "Run a coding agent behind pinfold.",
    "serve": "Run the gateway.",
    "demo": "Play a long sample run through the gateway. Needs no model, key or network.",
    "doctor": "Check the backend, its window, token counting, tool parsing and the database.",
    "pin": "Add, list, update, test and release pins.",
    "holds": "List, approve and deny the calls that wait for a go-ahead.",
    "log": "List conversations, or the turns and events of one.",
    "search": "Search every conversation, by words or with a question.",
    "report": "Show what turns cost, by day, model, user, project or conversation.",
    "show": "Show what the model saw at a turn.",
    "diff": "Show how a turn's prompt differs from what the client sent.",
    "audit": "Recheck a conversation's presence, attribution and replay.",
    "export": "Write conversations as JSON Lines.",
    "canary": "Plant a rule and see whether it survives long runs.",
    "erase": "Erase the text of a conversation or a user.",
    "key": "Make, list and revoke API keys.",
    "eval": "Compare profiles on recorded conversations or on generated tasks.",
    "rollout": "Sample branched rollouts and write snapshots with advantages.",
    "train": "Train a fold policy or a LoRA adapter.",
}
_WRAPPING = {"allow_interspersed_args": False}  # all that follows the name of the program is that program's
# Where a command is found, if not as `command` in the module of its name.
_PLACES = {
    **{name: f"log:{name}_command" for name in ("log", "search", "show", "diff", "audit", "export", "erase")},
    **{name: f"demo:{name}_command" for name in ("demo", "canary")},
    "holds": "pin:holds_command",
    "eval": "lab.eval:command",
    "rollout": "lab.train:rollout_command",
    "train": "lab.train:command",
}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack characters that a conversation has
    make_app(loaded=sys.argv[1:2])(prog_name="pinfold")


def make_app(loaded: Container[str]) -> typer.Typer:
    """The command line, in which only the `loaded` commands can run. Each is a function, or a `typer.Typer`."""
    app = typer.Typer(
        help="A context gateway: pins what must stay, folds the rest, and logs every edit.",
        no_args_is_help=True,
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        rich_markup_mode=None,  # Rich's help shows a switch as taking a <bool>
        pretty_exceptions_enable=False,
    )
    app.callback()(_options)
    for name, summary in COMMANDS.items():
        place = _PLACES.get(name, f"{name}:command")
        command = pkgutil.resolve_name(f"pinfold.cli.{place}") if name in loaded else _listed
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=summary, no_args_is_help=True)
        else:
            app.command(name, short_help=summary, context_settings=_WRAPPING if name == "run" else None)(command)
    return app


def _listed() -> None:
    """Stands in the help for a command that is not being run."""


def _print_version(asked: bool) -> None:
    if asked:
        from pinfold import __version__

        print(f"pinfold {__version__}")
        raise typer.Exit


def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    pass
