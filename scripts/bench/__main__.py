"""Time rcnn and its peers. Prints a summary, and writes the full results to a Markdown file."""

import argparse
import logging
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from rcnn.stages.common.errors import RcnnError
from scripts.bench import (
    api,
    cluster,
    detect,
    features,
    finetune,
    maps,
    presets,
    proposals,
    regress,
    report,
    scaling,
    startup,
    store,
    svm,
)
from scripts.bench.inputs import Inputs
from scripts.bench.measure import ROOT
from scripts.bench.results import Comparison

SHARED_DIRECTORY = ROOT.parent / "shared"
BUILD_DIRECTORY = ROOT / "build" / "bench"
SCALES = {"small": 1, "large": 10}
# These groups run once per size.
SCALED_GROUPS = {
    "proposals": proposals.run_benchmark,
    "features": features.run_benchmark,
    "finetune": finetune.run_benchmark,
    "svm": svm.run_benchmark,
    "regress": regress.run_benchmark,
    "detect": detect.run_benchmark,
    "maps": maps.run_benchmark,
}
FIXED_GROUPS = {
    "regress-memory": regress.run_memory_benchmark,
    "storage": features.run_storage_benchmark,
    "startup": startup.run_benchmark,
    "api": api.run_benchmark,
    "store": store.run_benchmark,
    "cluster": cluster.run_benchmark,
    "scaling": scaling.run_benchmark,
    "bundled": presets.run_bundled_benchmark,
    "presets": presets.run_benchmark,
}
GROUPS_WITHOUT_ALEXNET = {"maps", "bundled", "presets"}
OPTIONAL_DEPENDENCIES = {
    "features": ("onnx", "onnxruntime"),
    "cluster": ("distributed",),
    "presets": ("transformers",),
}


def parse_arguments() -> argparse.Namespace:
    groups = [*SCALED_GROUPS, *FIXED_GROUPS]
    parser = argparse.ArgumentParser("python -m scripts.bench", description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=SHARED_DIRECTORY / "data" / "voc2007",
        metavar="PATH",
        help="VOC directory with the splits train, val, minitrain and minival",
    )
    parser.add_argument(
        "--weights",
        type=Path,
        default=SHARED_DIRECTORY / "weights" / "alexnet-conv.safetensors",
        metavar="FILE",
        help="AlexNet weights; a missing fc6 or fc7 is initialized at random",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=groups,
        default=groups,
        metavar="GROUP",
        help=f"groups to run, out of: {', '.join(groups)}",
    )
    parser.add_argument("--size", choices=SCALES, help="run only this size; large is ten times small")
    parser.add_argument(
        "--work", type=Path, default=BUILD_DIRECTORY, metavar="DIR", help="directory of the prepared inputs"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=BUILD_DIRECTORY / "results.md",
        metavar="FILE",
        help="Markdown file for the full results (default: build/bench/results.md)",
    )
    return parser.parse_args()


def validate_dependencies(groups: Sequence[str]) -> None:
    """Raise RcnnError if one of `groups` needs a package that is not installed."""
    for group in groups:
        for package in OPTIONAL_DEPENDENCIES.get(group, ()):
            if not find_spec(package):
                raise RcnnError(f"The group {group} needs {package}: pip install -e '.[bench,cluster]'")


def iterate_runs(
    inputs: Inputs, groups: Sequence[str], sizes: Sequence[str]
) -> Iterator[tuple[str, Iterator[Comparison]]]:
    """Yield the label of each group and size, with an iterator that runs its comparisons."""
    for group in groups:
        if group in FIXED_GROUPS:
            yield group, FIXED_GROUPS[group](inputs)
        else:
            for size in sizes:
                yield f"{group}, {size}", SCALED_GROUPS[group](inputs, SCALES[size])


def main() -> None:
    arguments = parse_arguments()
    validate_dependencies(arguments.only)
    # Warnings about the small subsets, such as classes without examples, would interrupt the table.
    logging.getLogger("rcnn").setLevel(logging.ERROR)
    inputs = Inputs(arguments.data, weights_path=arguments.weights, directory=arguments.work)
    sizes = [arguments.size] if arguments.size else list(SCALES)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    # Results are flushed as they arrive, so that an interrupted run keeps them.
    with arguments.output.open("w", encoding="utf-8") as output_file:
        print(report.format_full_header(inputs), file=output_file, flush=True)
        if set(arguments.only) - GROUPS_WITHOUT_ALEXNET:
            inputs.train_small_model()  # This compiles the kernels, which no measurement should include.
        print(report.format_summary_header(), flush=True)
        for label, comparisons in iterate_runs(inputs, arguments.only, sizes):
            finished = []
            for comparison in comparisons:
                print(report.format_full_rows(comparison), file=output_file, flush=True)
                finished.append(comparison)
            print(report.format_summary_row(label, finished), flush=True)
    print(f"\n{report.METHOD}\nMemory, results and targets: {arguments.output}")


if __name__ == "__main__":
    try:
        main()
    except (RcnnError, OSError) as error:
        sys.exit(f"Error: {error}")
