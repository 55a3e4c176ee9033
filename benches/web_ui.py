"""Times each page of the web UI in Chromium, in a large workspace. Needs Linux, chromedriver and Pillow."""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from check_dataset import MODEL, photo, write_dataset

IMAGES = 10_000
STEPS = 100_000
RUNS = 200
TURNS = 5
# Each page, and what it must show to be usable.
PAGES = {
    "runs": f"all('#ended .run').length == {RUNS}",
    "runs/1": "all('#charts path').length && all('#samples img').length && all('#checkpoints li').length",
    "runs/1/try": "all('#try .ticks input').length",
    "runs/1/log": "all('#log').length",
    "compare?runs=1,2,3,4": "all('#charts path').length && all('#samples img').length",
    "datasets": "all('#datasets img').length",
    "datasets/1": "all('#gallery textarea').length",
    "new": "all('#wishes').length",
    "models": "all('#folders').length",
    "machine": "all('#devices li').length",
}
# The milliseconds from the start of the page's loading to the frame after that.
WAIT = """
    const all = selector => document.querySelectorAll(selector);
    const look = () => requestAnimationFrame(READY ? () => arguments[0](performance.now()) : look);
    look();
"""
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def call(url: str, body: object = None, method: str | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with DIRECT.open(urllib.request.Request(url, data, method=method)) as answer:
        return json.load(answer)


def lengthen(run: Path) -> None:
    """Gives a real run the metrics, the 4,000 samples and the 100 checkpoints of a long one."""
    metrics = run.with_name(f"{run.name}.metrics.jsonl")
    first = json.loads(metrics.read_text().splitlines()[0])
    with metrics.open("w") as file:
        for step in range(1, STEPS + 1):
            own = {"step": step, "loss": random.random(), "grad_norm": random.random()}
            validated = {"validation_loss": 1 / step**0.1} if step % 500 == 0 else {}
            print(json.dumps(first | own | validated), file=file)
    sample = next((run.parent / "sample").iterdir())
    for step in range(100, STEPS + 1, 100):
        for prompt in range(4):
            os.link(sample, sample.with_name(f"{run.name}_{step:06}_{prompt:02}_1.png"))
        if step % 1000 == 0:
            os.link(f"{run}.safetensors", f"{run}-step{step:08}.safetensors")


def fill(folder: Path, api: str) -> None:
    """`api` has {} in the place of a route."""
    write_dataset(folder / "large", IMAGES, (1024, 1024))
    for index in range(8):
        (folder / f"large/0-photo-{index}.jpg").write_bytes(photo((6000, 4000)))
    write_dataset(folder / "small", 2, (64, 64))
    call(api.format("datasets"), {"path": str(folder / "large")})
    config = f"""
        pretrained_model_name_or_path = '{MODEL.resolve()}'
        train_data_dir = '{folder / "small"}'
        resolution = 32
        network_dim = 4
        max_train_steps = 2
        sample_prompts = ['a cat --s 1']
        backend = 'cpu'
    """
    for first in range(0, RUNS, 25):
        call(api.format("runs"), {"config": config, "sweep": {"seed": list(range(first, first + 25))}})
    while any(run["state"] != "finished" for run in call(api.format("runs"))):
        time.sleep(1)
    for run in call(api.format("runs"))[:4]:
        lengthen(Path(run["output"]))


def time_pages(address: str) -> dict[str, list[float]]:
    driver = subprocess.Popen(["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True)
    try:
        line = next(line for line in driver.stdout or [] if "successfully on port" in line)
        sessions = f"http://127.0.0.1:{line.split()[-1].rstrip('.')}/session"
        flags = ["--headless", "--no-sandbox", "--no-proxy-server", "--window-size=1280,900"]
        wanted = {"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}}
        session = f"{sessions}/{call(sessions, wanted)['value']['sessionId']}"
        seconds: dict[str, list[float]] = {page: [] for page in PAGES}
        for _ in range(TURNS):
            for page, ready in PAGES.items():
                call(f"{session}/url", {"url": "about:blank"})
                call(f"{session}/url", {"url": f"{address}#/{page}"})
                script = {"script": WAIT.replace("READY", f"({ready})"), "args": []}
                seconds[page].append(call(f"{session}/execute/async", script)["value"] / 1000)
                # Its images and its check load too, and count towards the server's memory.
                time.sleep(2)
        call(session, method="DELETE")
        return seconds
    finally:
        driver.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    program = parser.parse_args().program
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [program, "ui", "--workspace", folder / "work", "--port=0", "--no_browser"]
        environment = os.environ | {"LORAKILN_CACHE_DIR": str(folder / "cache")}
        server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        try:
            address = next(iter(server.stdout or [])).split()[-1]
            api = address.replace("/?", "/api/v1/{}?")
            fill(folder, api)
            start = time.perf_counter()
            check = call(api.format("datasets/1/check"), {"resolution": 1024})
            while call(api.format(f"jobs/{check['id']}"))["ended_at"] is None:
                time.sleep(0.5)
            print(f"The dataset's first check, behind its page: {time.perf_counter() - start:.0f} s")
            for page, seconds in time_pages(address).items():
                print(f"{page:<24}{statistics.median(seconds):.2f} s, and {max(seconds):.2f} s at worst")
            status = Path(f"/proc/{server.pid}/status").read_text()
            print(f"The server's peak: {int(status.split('VmHWM:')[1].split()[0]) * 1024 / 1e6:.0f} MB")
        finally:
            server.kill()


if __name__ == "__main__":
    main()
