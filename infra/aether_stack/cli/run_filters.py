"""The options by which a command selects runs. They are the filters of `/history`."""

import argparse
from typing import cast

from aether.typed_client import HistoryFilters

_REPEATABLE_FILTERS = (
    *("environment", "status", "severity", "verdict", "tool", "model", "prompt", "version", "tag"),
    *("session_id", "user_id"),
)


def add_filter_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("run filters", "A repeated filter matches any of its values.")
    group.add_argument("--text", help='only runs whose content has all these words; "..." is a phrase')
    group.add_argument("--search", help="only runs with these words in their ids, names or errors")
    group.add_argument(
        "--score",
        action="append",
        metavar="FILTER",
        help="NAME, '!NAME', NAME=LABEL or 'NAME<0.5'; repeat it to require several",
    )
    group.add_argument(
        "--metadata", action="append", metavar="KEY=VALUE", help="repeat it to require several"
    )
    group.add_argument(
        "--since", metavar="TIME", help="such as 2027-01-31T14:00; UTC unless it has an offset"
    )
    group.add_argument("--until", metavar="TIME", help="exclusive")
    for name in _REPEATABLE_FILTERS:
        group.add_argument(f"--{name.replace('_', '-')}", action="append")


def get_filters(args: argparse.Namespace) -> HistoryFilters:
    """Return the filters that were given."""
    names = ("text", "search", "score", "metadata", "since", "until", *_REPEATABLE_FILTERS)
    return cast(HistoryFilters, {name: value for name in names if (value := getattr(args, name)) is not None})
