"""The options that override Kueue's detected release and feature gates."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager

from kueueui.cli.errors import CommandError
lazy from kueueui.cluster import installation


def add_release_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kueue-version", metavar="VERSION", help="instead of the version of Kueue's Deployment")
    parser.add_argument("--kueue-feature-gates", metavar="NAME=BOOL,...", help="override these of Kueue's gates")


@contextmanager
def export_release_arguments(arguments: argparse.Namespace) -> Iterator[None]:
    """Set and validate the environment variables that the options stand for, until the block exits."""
    options = {
        installation.VERSION_SETTING: getattr(arguments, "kueue_version", None),
        installation.GATES_SETTING: getattr(arguments, "kueue_feature_gates", None),
    }
    variables = {name: value for name, value in options.items() if value}
    if variables and getattr(arguments, "server", None):
        raise CommandError("--kueue-version and --kueue-feature-gates cannot be combined with --server.")
    previous = {name: os.environ.get(name, "") for name in variables}
    os.environ.update(variables)
    try:
        installation.apply_override(None)
        yield
    except installation.OverrideError as error:
        raise CommandError(str(error)) from None
    finally:
        os.environ.update(previous)
