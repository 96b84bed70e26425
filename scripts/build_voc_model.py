"""Rebuild the bundled detector, and print its metrics for the model card."""

import argparse
import logging
import shutil
import sys
import tempfile
from pathlib import Path

from rcnn import Experiment
from rcnn.reporting.tables import format_metrics
from rcnn.stages.common.errors import RcnnError

ROOT = Path(__file__).resolve().parents[1]
MODEL_PATH = ROOT / "pipeline" / "models" / "voc.rcnn"
SETTINGS = {"data.train": "train", "data.test": "val"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.build_voc_model", description=__doc__)
    parser.add_argument("data", type=Path, help="PASCAL VOC 2007, with the splits train and val")
    parser.add_argument("--cache", type=Path, default=ROOT / "cache", help="cache directory")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rcnn").setLevel(logging.INFO)
    experiment = Experiment(
        arguments.data.resolve(),
        preset="shared",
        settings=SETTINGS,
        cache=arguments.cache,
        use_project_file=False,
    )
    # Training directly to MODEL_PATH would leave a backup of the previous model in the package.
    with tempfile.TemporaryDirectory() as directory:
        trained_path = Path(directory, MODEL_PATH.name)
        metrics = experiment.write_model(trained_path)
        shutil.copyfile(trained_path, MODEL_PATH)
    print(*format_metrics(metrics.to_dict()), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except RcnnError as error:
        sys.exit(f"Error: {error}")
