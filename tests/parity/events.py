"""Writes the event fixture with TensorBoard's own writer, or reads a run's events with its own reader."""

import argparse
import json
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

KEYS = {
    "loss/current": "loss",
    "lr/unet": "lr",
    "norm/grad_norm": "grad_norm",
    "norm/loss_scale": "loss_scale",
    "time/step_seconds": "seconds",
    "loss/validation/step_average": "validation_loss",
}


def write(path: Path) -> None:
    image = Summary.Image(height=2, width=3, colorspace=3, encoded_image_string=b"picture")
    values = [Summary.Value(tag="number", simple_value=0.25), Summary.Value(tag="picture", image=image)]
    with path.open("wb") as file:
        for event in (
            Event(wall_time=1, file_version="brain.Event:2"),
            Event(wall_time=1, step=5, session_log=SessionLog(status=SessionLog.START)),
            Event(wall_time=2, step=300, summary=Summary(value=values)),
        ):
            RecordWriter(file).write(event.SerializeToString())


def check(folder: Path, metrics: Path) -> None:
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0}).Reload()
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    expected: dict[str, list[tuple[int, float]]] = {}
    for index, line in enumerate(lines):
        values = {tag: line.get(key) for tag, key in KEYS.items()}
        values["loss/average"] = np.mean([line["loss"] for line in lines[max(index - 99, 0) : index + 1]])
        values |= {
            f"loss/validation/rank_{k}": loss for k, loss in line.get("validation_loss_by_rank", {}).items()
        }
        for tag, value in values.items():
            if value is not None:
                expected.setdefault(tag, []).append((line["step"], value))
    assert set(events.Tags()["scalars"]) == set(expected)
    for tag, points in expected.items():
        read = [(event.step, event.value) for event in events.Scalars(tag)]
        np.testing.assert_allclose(read, points, rtol=1e-6, err_msg=tag)
        print(f"{tag}: {len(read)} values, as in {metrics.name}")

    name = metrics.name.removesuffix(".metrics.jsonl")
    for tag in events.Tags()["images"]:
        prompt = int(tag.removeprefix("sample_"))
        for picture in events.Images(tag):
            (file,) = (metrics.parent / "sample").glob(f"{name}_{picture.step:06}_{prompt:02}_*.png")
            assert picture.encoded_image_string == file.read_bytes(), file
        print(f"{tag}: the images of steps {[picture.step for picture in events.Images(tag)]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("write")
    checking = commands.add_parser("check")
    checking.add_argument("folder", type=Path)
    checking.add_argument("metrics", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "write":
        write(Path(__file__).parent / "fixtures/events.tfrecord")
    else:
        check(arguments.folder, arguments.metrics)


if __name__ == "__main__":
    main()
