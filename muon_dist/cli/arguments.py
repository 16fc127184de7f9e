"""From a command line and a YAML file to a `Config`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import yaml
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
    parser.epilog = " ".join(f"{short} is short for {full}." for short, full in SHORTHANDS.items())
    argv = [_expand(argument) for argument in argv]
    arguments = parse(parser, argv)
    origin = "command line"
    if path := arguments.config:
        origin = f"{path} and the command line" if len(argv) > 1 else path
        file_parser = ArgumentParser(exit_on_error=False)
        file_parser.add_class_arguments(Config)
        with _blame(path):
            settings = file_parser.parse_object(_read_yaml(path))
        arguments = parse(parser, argv, settings)
    with _blame(origin):
        return from_dict(Config, arguments.as_dict()), arguments


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would drop the first without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise InputError(f"line {key.start_mark.line + 1} sets {key.value} a second time")
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def _read_yaml(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        settings = yaml.load(file, _Loader)
    if not isinstance(settings, dict):
        raise InputError("expected lines of the form `key: value`")
    sections = {entry.name for entry in fields(Config) if is_dataclass(entry.type)}
    for name in sections.intersection(settings):
        settings[name] = settings[name] or {}  # as when all its lines are commented out
        if not isinstance(settings[name], dict):
            raise InputError(f"{name} is a section: put `key: value` lines under it")
    return {str(key): value for key, value in settings.items() if value != {}}


def _expand(argument: str) -> str:
    option, equals, value = argument.partition("=")
    return SHORTHANDS.get(option, option) + equals + value


@contextmanager
def _blame(origin: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{origin}: {error.strerror}") from error
    except (ArgumentError, InputError, yaml.YAMLError) as error:
        raise InputError(f"{origin}: {error}") from error
