"""Verify checkpoints, export their weights for inference, or delete rows from them.

DIR is a job's --checkpoint-dir (a local path or an fsspec URL), one checkpoint in it, or the
directory of a tag, such as checkpoints/tags/best.

Examples:
  psstrategy checkpoint inspect checkpoints
  psstrategy checkpoint export checkpoints model.safetensors
  psstrategy checkpoint delete-rows checkpoints --table users --ids ids.txt
"""

import argparse
import json
import sys
from datetime import datetime
from typing import Any

from rich import filesize

from psstrategy.checkpoint.non_finite import describe_non_finite_tables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True)
    inspect_parser = subparsers.add_parser(
        "inspect",
        help="list the checkpoints and verify every file",
        description="List the checkpoints and verify every file. Exits 1 if any is corrupt or has "
        "NaN or infinite values.",
        epilog="Example: psstrategy checkpoint inspect checkpoints --json",
    )
    export_parser = subparsers.add_parser(
        "export",
        help="write the weights to one safetensors file",
        description="Write the weights of the latest valid checkpoint to one safetensors file.",
        epilog="Example: psstrategy checkpoint export checkpoints model.safetensors",
    )
    for subparser in (inspect_parser, export_parser):
        subparser.add_argument(
            "directory", metavar="DIR", help="a checkpoint directory, or one checkpoint"
        )
    inspect_parser.add_argument("--json", action="store_true", help="print the report as JSON")
    export_parser.add_argument(
        "output_path",
        metavar="OUT",
        nargs="?",
        help="output file or directory (default: DIR/export.safetensors)",
    )
    export_parser.add_argument(
        "--dtype",
        choices=("float32", "float16", "int8"),
        default="float32",
        help="how rows of sparse tables are stored; int8 has a scale per row (default: float32)",
    )
    _add_deletion_arguments(
        subparsers.add_parser(
            "delete-rows",
            help="delete rows from every checkpoint and export",
            description="Delete rows, with their optimizer state and admission counts, from every "
            "checkpoint and export in DIR. If it is interrupted, run it again.",
            epilog="Example: psstrategy checkpoint delete-rows checkpoints --table users --ids "
            "names.txt --hash string --hash-column user",
            allow_abbrev=False,
        )
    )


def _add_deletion_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a checkpoint directory")
    parser.add_argument("--table", metavar="NAME", required=True, help="the sparse table")
    parser.add_argument(
        "--ids",
        metavar="FILE",
        required=True,
        help="a text, CSV, .json, .npy or .parquet file of ids, or - for standard input",
    )
    parser.add_argument("--column", metavar="NAME", help="the column of FILE that has the ids")
    parser.add_argument(
        "--hash",
        choices=("string", "integer"),
        help="FILE has raw values of this type, which the script converts with hash_ids",
    )
    parser.add_argument(
        "--hash-column", metavar="NAME", help="the `column` argument of hash_ids in the script"
    )


def main(args: argparse.Namespace) -> int:
    actions = {"inspect": _run_inspect, "export": _run_export, "delete-rows": _run_deletion}
    return actions[args.action](args)


def _run_deletion(args: argparse.Namespace) -> int:
    from psstrategy.checkpoint import delete_rows
    from psstrategy.cli.id_file import read_id_file

    if args.hash_column is not None and not args.hash:
        raise ValueError("--hash-column requires --hash string or --hash integer")
    ids = read_id_file(args.ids, args.column, args.hash, args.hash_column)
    result = delete_rows(args.directory, args.table, ids)
    for path, row_count in result.row_counts.items():
        print(f"{path}: deleted {row_count:,} rows")
    for path in result.removed_paths:
        print(f"{path}: removed, because it was incomplete")
    print(f"{result.found_count:,} of {result.id_count:,} ids had a row in table {args.table!r}")
    if not result.found_count:
        print(
            "No id had a row. If the script converts values with hash_ids, --hash and "
            "--hash-column must match its arguments.",
            file=sys.stderr,
        )
    return 0


def _run_export(args: argparse.Namespace) -> int:
    from psstrategy.checkpoint import export_checkpoint

    result = export_checkpoint(args.directory, args.output_path, dtype=args.dtype)
    for corruption in result.skipped:
        print(f"Skipped invalid checkpoint {corruption.name}: {corruption.reason}", file=sys.stderr)
    for entry in result.unrecognized_checkpoints:
        print(f"Skipped {entry.name}: {entry.description}", file=sys.stderr)
    if result.non_finite_tables:
        description = describe_non_finite_tables(result.non_finite_tables)
        print(f"The export has {description}", file=sys.stderr)
    print(f"Wrote step {result.step} ({result.checkpoint_name}) to {result.path}")
    return 0


def _run_inspect(args: argparse.Namespace) -> int:
    from psstrategy.checkpoint.inspection import inspect_checkpoints, is_valid

    document = inspect_checkpoints(args.directory)
    reports = document["checkpoints"]
    if args.json:
        print(json.dumps(document))
    else:
        print("\n".join(map(_format_summary, reports)))
        for tag, report in document["tags"].items():
            print(f"tags/{tag}/{_format_summary(report)}")
        for entry in document["unrecognized"]:
            print(f"{entry['name']}  unrecognized: {entry['description']}")
        latest_valid = next(filter(is_valid, reports), None)
        print(f"\n{_format_details(latest_valid)}" if latest_valid else "\nNo checkpoint is valid.")
    return 0 if all(map(is_valid, [*reports, *document["tags"].values()])) else 1


def _format_summary(report: dict[str, Any]) -> str:
    if report["damage"]:
        return f"{report['name']}  DAMAGED: {report['damage']}"
    if tables := report["non_finite_tables"]:
        return f"{report['name']}  NON-FINITE: {describe_non_finite_tables(tables)}"
    publish_time = datetime.fromtimestamp(report["time"])
    kind = "incremental" if report["parent"] else "full"
    size = filesize.decimal(report["bytes"])
    return f"{report['name']}  ok  {publish_time:%Y-%m-%d %H:%M:%S}  {kind}, {size}"


def _format_details(report: dict[str, Any]) -> str:
    keys = ("step", "samples", "mode", "workers", "servers")
    lines = [
        f"Latest valid checkpoint: {report['name']}",
        "  " + ", ".join(f"{key} {report[key]}" for key in keys),
    ]
    for table in report["tables"]:
        if "shape" in table:
            description = f"dense, shape {tuple(table['shape'])}"
        else:
            description = f"sparse, dim {table['dim']}, {table['rows']:,} rows"
            if report["parent"]:
                description += (
                    f" ({table['written']:,} written, {table['removed']:,} removed in this "
                    "increment)"
                )
        lines.append(f"  {table['name']!r}: {description}")
    return "\n".join(lines)
