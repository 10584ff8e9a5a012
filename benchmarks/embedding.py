"""`embed` and `predict`, loading the model included, and the ONNX export, against timm's bare forward pass."""

import argparse
import contextlib
import io
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import ssltk
from measuring import alternate, table
from ssltk.commands.deployments.onnx_file import runner
from ssltk.commands.settings import Settings
from ssltk.data.sources import open_source
from ssltk.data.unreadable import Skipped
from ssltk.hardware.precision import DTYPES, autocast, choose_precision

BATCH = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("--model", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--count", type=int, default=400, help="how many of the images")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--onnx", action="store_true", help="also export the model, and run it with onnxruntime")
    parser.add_argument("--int8", action="store_true", help="also export it with --int8")
    arguments = parser.parse_args()
    os.environ.update(SSLTK_CACHE_GB="0", ORT_DISABLE_TELEMETRY="1")
    records = list(islice(open_source(arguments.images, "flat").records(), arguments.count))
    paths = [record.content for record in records]
    model = Settings(arguments.model).load(None)
    framed = [image.pixels for image in model.frame(records, Skipped())]
    batches = (torch.stack(framed) / 255).split(BATCH)
    results = {}

    def decoding() -> None:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(lambda path: Image.open(path).convert("RGB").size, paths))

    @torch.inference_mode()
    def forward(precision: str) -> None:
        with autocast(model.device, DTYPES[precision]):
            for pixels in batches:
                model.encoder.model(pixels.to(model.device, memory_format=torch.channels_last)).cpu()

    def predict() -> None:
        ssltk.predict(arguments.model, (paths[:40], np.arange(40) % 10), paths)

    def embed() -> None:
        results["embed"] = ssltk.embed(arguments.model, paths).features

    def through_onnx() -> None:
        results["onnx"] = np.concatenate([session.run(None, {"pixels": pixels.numpy()})[0] for pixels in batches])

    best = choose_precision("auto", model.device.type)
    jobs = {"bare decoding": decoding, "embed": embed, "predict": predict}
    jobs |= {f"timm in {precision}": partial(forward, precision) for precision in ("fp32", best)}
    with contextlib.redirect_stdout(io.StringIO()), tempfile.TemporaryDirectory() as scratch:
        if arguments.onnx:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            session = onnxruntime.InferenceSession(ssltk.export(arguments.model, Path(scratch, "model.onnx")), options)
            jobs["onnxruntime's forward"] = through_onnx
        if arguments.int8:
            file = ssltk.export(arguments.model, Path(scratch, "int8.onnx"), source=paths, int8=True)
            run = runner(file.read_bytes())
            jobs["the same in int8"] = lambda: list(map(run, batches))
        seconds = alternate(jobs, arguments.rounds, 0)
    bare = [seconds["timm in fp32"], seconds[f"timm in {best}"]]
    rows = [[name, f"{len(paths) / x:.1f}", *(f"{other / x:.2f}" for other in bare)] for name, x in seconds.items()]
    print(table([f"{len(paths):,} images", "images a second", "against timm in fp32", f"in {best}"], rows))
    if arguments.onnx:
        print(f"ONNX's features differ from embed's by at most {np.abs(results['onnx'] - results['embed']).max():.1e}")


if __name__ == "__main__":
    main()
