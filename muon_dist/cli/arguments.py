"""From a command line and a YAML file to a `Config`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jsonargparse import ArgumentError, ArgumentParser, Namespace

from muon_dist.cli import COMMANDS
from muon_dist.dit.config import Config, from_dict
from muon_dist.dit.errors import InputError

SHORTHANDS = {"--data": "--data.path", "--optimizer": "--optimizer.name"}


def new_parser(command: str) -> ArgumentParser:
    return ArgumentParser(
        prog=f"muon-dist {command}",
        description=COMMANDS[command],
        exit_on_error=False,
        allow_abbrev=False,
    )


def parse(parser: ArgumentParser, argv: list[str], base: Namespace | None = None) -> Namespace:
    with _blame("command line"):
        return parser.parse_args(argv, namespace=base)


def load_config(argv: list[str], parser: ArgumentParser) -> tuple[Config, Namespace]:
    """Read `[CONFIG.yaml] [--any.key VALUE ...]`; the command line wins over the file.

    The namespace holds any further options that the caller has added to the parser.
    """
    parser.add_argument("config", nargs="?", help="a YAML file; without one, the built-in run")
    parser.add_class_arguments(Config)
    argv = [_expand(argument) for argument in argv]
    arguments = parse(parser, argv)
    origin = "command line"
    if path := arguments.config:
        origin = f"{path} and the command line" if len(argv) > 1 else path
        file_parser = ArgumentParser(exit_on_error=False)
        file_parser.add_class_arguments(Config)
        with _blame(path):
            text = Path(path).read_text(encoding="utf-8-sig")
            settings = file_parser.parse_string(text)
        arguments = parse(parser, argv, settings)
    with _blame(origin):
        return from_dict(Config, arguments.as_dict()), arguments


def _expand(argument: str) -> str:
    option, equals, value = argument.partition("=")
    return SHORTHANDS.get(option, option) + equals + value


@contextmanager
def _blame(origin: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{origin}: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"{origin}: not UTF-8 text; save it as UTF-8") from error
    except (ArgumentError, InputError) as error:
        raise InputError(f"{origin}: {error}") from error
