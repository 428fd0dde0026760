"""Compare the estimated gradient noise scale with the exact one, on synthetic gradients.

python -m benchmarks.goodput.noise_accuracy
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.goodput import noise_accuracy_job
from benchmarks.goodput.noise_accuracy_job import SampleGradients
from benchmarks.jobs import run_to_completion
from psstrategy.launch import JobSpec


def estimate_noise_scale(signal: float) -> float:
    with tempfile.TemporaryDirectory() as directory:
        script, run_directory = noise_accuracy_job.__file__, Path(directory, "run")
        spec = JobSpec(script, [str(signal)], workers=2, run_dir=run_directory)
        return run_to_completion(spec).status["noise_scale"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for signal in (0.3, 0.1, 0.03):
        exact = SampleGradients(signal).compute_noise_scale()
        estimate = estimate_noise_scale(signal)
        error = estimate / exact - 1
        print(f"noise scale {exact:.1f}: estimated {estimate:.1f} ({error:+.1%})", flush=True)


if __name__ == "__main__":
    main()
