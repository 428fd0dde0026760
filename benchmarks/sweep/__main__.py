"""Vary one parameter of `sparse-512` at a time, and time each command's start-up.

python -m benchmarks.sweep [SUBSTRING...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.jobs import run_to_completion
from psstrategy.cli import COMMANDS
from psstrategy.launch import JobSpec
from psstrategy.transport.certificates import generate_certificate

BASE_CASE = {
    "width": 16,
    "batch_size": 512,
    "id_distribution": "zipf",
    "table_count": 1,
    "row_count": 0,
    "table_options": {},
    "optimizer": "Adagrad",
    "optimizer_options": {},
    "torch_module": "",
    "job_options": {},
}
CASES = {
    "sparse-512": {},
    **{f"width {width}": {"width": width} for width in (1, 8, 64, 250)},
    **{f"batch {size}": {"batch_size": size} for size in (32, 65_536)},
    **{
        f"{distribution} ids": {"id_distribution": distribution}
        for distribution in ("uniform", "sequential")
    },
    "26 tables": {"table_count": 26},
    **{name: {"optimizer": name} for name in ("SGD", "RowWiseAdagrad", "Adam", "AdamW", "Ftrl")},
    "SGD with momentum": {"optimizer": "SGD", "optimizer_options": {"momentum": 0.9}},
    "admission": {"table_options": {"admit_after": 3}},
    "eviction by budget": {"table_options": {"max_rows": 100_000}},
    "eviction by age": {"table_options": {"max_age": 16}},
    "PyTorch Embedding": {"torch_module": "Embedding"},
    "PyTorch EmbeddingBag": {"torch_module": "EmbeddingBag"},
    "PyTorch, 26 Embeddings": {"torch_module": "Embedding", "table_count": 26},
    "4 servers": {"job_options": {"servers": 4}},
    "16 workers": {"job_options": {"workers": 16}},
    "TCP": {"job_options": {"transport": "tcp"}},
    "TCP with TLS": {"job_options": {"transport": "tcp"}, "tls": True},
    "gRPC alone": {"job_options": {"transport": "grpc"}},
    "gRPC alone with TLS": {"job_options": {"transport": "grpc"}, "tls": True},
    "embedded server": {"job_options": None},
    **{
        f"{millions}M rows of width 8": {"width": 8, "row_count": millions * 10**6}
        for millions in (1, 100)
    },
}


def measure_case(case: dict, directory: Path) -> dict:
    (directory / "case.json").write_text(json.dumps(case))
    script, options = Path(__file__).with_name("job.py"), case["job_options"]
    if case.get("tls"):
        tls = generate_certificate(["127.0.0.1"])
        options = options | {"tls_certificate": directory / "crt", "tls_key": directory / "key"}
        options["tls_certificate"].write_text(tls.certificate)
        options["tls_key"].write_text(tls.key)
    if options is None:
        subprocess.run([sys.executable, script, directory], check=True)
    else:
        run_to_completion(JobSpec(script, [str(directory)], run_dir=directory / "run", **options))
    return json.loads((directory / "result.json").read_text())


def format_result(result: dict) -> str:
    seconds = result["round_seconds"]
    text = f"{seconds * 1e3:8.2f} ms{seconds / result['id_count'] * 1e9:6.0f} ns/id"
    if "max_push_seconds" in result:
        text += f", longest push {result['max_push_seconds'] * 1e3:.0f} ms"
    return text


def measure_startup(command: str) -> float:
    start_time = time.perf_counter()
    subprocess.check_output([sys.executable, "-m", "psstrategy", command, "--help"])
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("substrings", nargs="*", help="run only the cases whose names contain one")
    substrings = parser.parse_args().substrings
    for name, overrides in CASES.items():
        if not substrings or any(substring in name for substring in substrings):
            with tempfile.TemporaryDirectory() as directory:
                result = measure_case(BASE_CASE | overrides, Path(directory))
            print(f"{name:24}{format_result(result)}", flush=True)
    if not substrings:
        for command in COMMANDS:
            seconds = min(measure_startup(command) for _ in range(3))
            print(f"{command + ' --help':24}{seconds:8.2f} s")


if __name__ == "__main__":
    main()
