"""Throughput and latency of `asr-train serve` for many clients, beside `transcribe` and a server around faster-whisper.

python benchmarks/serving.py MODEL MANIFEST
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
from openai import OpenAI
from turns import ASR_TRAIN, PEERS, plain_manifest, spread

from asr_train import api
from asr_train.cli.process import keep_freed_memory


def served(command: list[object], files: list[str], clients: int) -> tuple[float, list[float]]:
    """The seconds for all files, and each one's latency."""
    with subprocess.Popen([str(each) for each in command], stdout=subprocess.PIPE, text=True) as server:
        try:
            client = OpenAI(base_url=server.stdout.readline().strip(), api_key="none", max_retries=0)

            def latency(file: str) -> float:
                started = time.monotonic()
                client.audio.transcriptions.create(model="any", file=Path(file), language="en")
                return time.monotonic() - started

            latency(files[0])
            started = time.monotonic()
            with ThreadPoolExecutor(clients) as pool:
                latencies = list(pool.map(latency, files))
            return time.monotonic() - started, latencies
        finally:
            server.send_signal(signal.SIGTERM)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--clips", type=int, default=128)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        lines = plain_manifest(options.manifest, Path(scratch)).read_text().splitlines()
        files = [json.loads(line)["audio"] for line in lines[: options.clips]]
        audio = sum(soundfile.info(file).duration for file in files)
        export = Path(scratch, "ct2")
        subprocess.run([*ASR_TRAIN, "export", options.model, export, "--format=ct2"], check=True, stdout=sys.stderr)
        servers = {
            "`asr-train serve`": [*ASR_TRAIN, "serve", options.model, "--port=0"],
            "A server around faster-whisper": [sys.executable, PEERS / "faster_whisper_server.py", export],
        }
        keep_freed_memory()  # as the commands do
        model = api.load(options.model, language="en")
        model.transcribe(files[0])
        speeds = defaultdict(list)
        latencies = defaultdict(list)
        for _ in range(options.rounds):
            started = time.monotonic()
            model.transcribe(files)
            speeds["`transcribe`, once the model is loaded"].append(audio / (time.monotonic() - started))
            for name, command in servers.items():
                seconds, of_the_round = served(command, files, options.clients)
                speeds[name].append(audio / seconds)
                latencies[name] += of_the_round
    print("| | Audio s/s | `serve` against it | Median latency (s) | 95th percentile |\n|---|---|---|---|---|")
    for name, own in speeds.items():
        ratios = np.divide(speeds["`asr-train serve`"], own)
        percentiles = ["", ""]
        if name in servers:
            percentiles = [f"{each:.1f}" for each in np.percentile(latencies[name], [50, 95])]
        print(f"| {' | '.join([name, spread(own), spread(ratios), *percentiles])} |")


if __name__ == "__main__":
    main()
