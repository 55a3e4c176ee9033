"""Times a first and a second check of datasets of several sizes. Needs GNU time and Pillow."""

import argparse
import io
import os
import subprocess
import tempfile
import time
from pathlib import Path

from PIL import Image

MODEL = Path(__file__).parent.parent / "tests/parity/fixtures/sdxl.safetensors"
# Pictures, and their size.
DATASETS = [(2_000, (1024, 1024)), (20_000, (1024, 1024)), (200, (3840, 2160)), (100, (6000, 4000))]


def photo(size: tuple[int, int]) -> bytes:
    """A JPEG with about as much detail as a photo has."""
    bands = [Image.effect_noise((size[0] // 8, size[1] // 8), 40) for _ in "RGB"]
    file = io.BytesIO()
    Image.merge("RGB", bands).resize(size).save(file, "JPEG", quality=85)
    return file.getvalue()


def write_dataset(folder: Path, count: int, size: tuple[int, int]) -> None:
    """The images are hard links, which need no room; each is still read and decoded."""
    folder.mkdir()
    (folder / "0.jpg").write_bytes(photo(size))
    for index in range(count):
        if index:
            os.link(folder / "0.jpg", folder / f"{index}.jpg")
        caption = f"a photo of cat {index}, sitting on a sofa, indoors, soft light, looking at the viewer"
        (folder / f"{index}.txt").write_text(caption)


def check(program: Path, folder: Path, threads: int | None) -> tuple[float, float, float]:
    """Seconds, the cores that were busy, and the peak memory in MB."""
    command = [program, "train", "--dry_run", "--backend=cpu", "--resolution=64", "--network_dim=4"]
    command += [f"--pretrained_model_name_or_path={MODEL}", f"--train_data_dir={folder / 'img'}"]
    command += [f"--output_dir={folder / 'out'}"]
    environment = os.environ | {"LORAKILN_CACHE_DIR": str(folder / "cache")}
    if threads:
        environment["RAYON_NUM_THREADS"] = str(threads)
        # What glibc allows on a machine with that many cores.
        environment["MALLOC_ARENA_MAX"] = str(8 * threads)
    # GNU time, since a child of this process would count this process's memory too.
    start = time.perf_counter()
    ran = subprocess.run(
        ["time", "-f", "%U %S %M", *map(str, command)], env=environment, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if ran.returncode:
        raise SystemExit(ran.stderr)
    user, system, kibibytes = map(float, ran.stderr.splitlines()[-1].split())
    return seconds, (user + system) / seconds, kibibytes * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="a release build of lorakiln")
    parser.add_argument("--photo-threads", type=int, default=32, help="threads for the large photos")
    arguments = parser.parse_args()
    print("| Pictures | First check | Cores busy | Peak memory | Second check | Speed-up |")
    print("|---|---|---|---|---|---|")
    for count, size in DATASETS:
        threads = arguments.photo_threads if size[0] > 1024 else None
        with tempfile.TemporaryDirectory() as name:
            write_dataset(Path(name) / "img", count, size)
            first, cores, megabytes = check(arguments.program, Path(name), threads)
            second = check(arguments.program, Path(name), threads)[0]
        what = f"{count:,} of {size[0]}×{size[1]}" + (f", {threads} threads" if threads else "")
        print(f"| {what} | {first:.1f} s | {cores:.1f} | {megabytes:.0f} MB ", end="")
        print(f"| {second:.2f} s | {first / second:.0f}× |", flush=True)


if __name__ == "__main__":
    main()
