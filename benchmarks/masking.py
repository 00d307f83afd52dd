"""Counts false masks in recorded traffic, and the share of records that reach the exact rules.

    python benchmarks/masking.py DIRECTORY [DIRECTORY ...]

Reads each .json, .jsonl and .jsonl.gz file. A line, or a .json file, is one record. Every masked value counts
as a false mask and is listed with its path, so that a real secret in the data can be discounted.
"""

import argparse
import gzip
import json
from collections import Counter
from pathlib import Path

from pydantic_core import to_json

from aether.masking import mask_json, may_contain_secret


def read_records(directory):
    for path in sorted(directory.rglob("*")):
        if path.suffix == ".json":
            yield json.loads(path.read_bytes())
        elif path.name.endswith((".jsonl", ".jsonl.gz")):
            with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
                yield from (json.loads(line) for line in file if line.strip())


def iterate_leaves(value, path=""):
    if isinstance(value, dict):
        for name, item in value.items():
            yield from iterate_leaves(item, f"{path}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from iterate_leaves(item, f"{path}[]")
    else:
        yield path, value


def format_difference(original, masked):
    """Return the part of `original` around its first difference from `masked`."""
    original, masked = str(original), str(masked)
    index = next((i for i, (a, b) in enumerate(zip(original, masked, strict=False)) if a != b), 0)
    return original[max(index - 30, 0) : index + 30]


def report_directory(directory, example_count):
    record_count = value_count = hinted_count = changed_count = 0
    masks = Counter()
    for record in read_records(directory):
        encoded, leaves = to_json(record), list(iterate_leaves(record))
        record_count += 1
        value_count += len(leaves)
        hinted_count += may_contain_secret(encoded)
        if (masked := mask_json(encoded)) is not encoded:
            changed_count += 1
            masks.update(
                (path, format_difference(value, masked_value))
                for (path, value), (_, masked_value) in zip(
                    leaves, iterate_leaves(json.loads(masked)), strict=True
                )
                if value != masked_value
            )
    if not record_count:
        raise SystemExit(f"{directory} contains no .json, .jsonl or .jsonl.gz records")
    print(f"{directory}: {record_count:,} records, {value_count:,} values")
    print(f"  reach the exact rules: {hinted_count:,} ({hinted_count / record_count:.1%})")
    print(f"  masked: {masks.total():,} values in {changed_count:,} records")
    for (path, excerpt), count in masks.most_common(example_count):
        print(f"  {count:6,}  {path}  {excerpt!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--examples", type=int, default=20, help="the number of masked values to list")
    arguments = parser.parse_args()
    for directory in arguments.directories:
        report_directory(directory, arguments.examples)


if __name__ == "__main__":
    main()
