"""`ssltk.embed`, model loading included, against bare decoding and the bare forward pass on the same cores."""

import argparse
import contextlib
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from PIL import Image

import ssltk
from measuring import alternate, table
from ssltk.commands.opening import open_model
from ssltk.data.opening import open_source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    opened = open_model(arguments.model, ())
    bare, size = opened.encoders[0].model, opened.context.size
    contents = [record.content for record in open_source(arguments.images, "flat").records()]
    pixels = torch.rand(16, 3, size, size).contiguous(memory_format=torch.channels_last)
    pixels = pixels.to(next(bare.parameters()).device)

    def read(content: bytes | Path) -> None:
        Image.open(content if isinstance(content, Path) else io.BytesIO(content)).convert("RGB")

    def decoding() -> None:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(read, contents))

    @torch.no_grad()
    def forward() -> None:
        for start in range(0, len(contents), len(pixels)):
            bare(pixels[: len(contents) - start]).cpu()

    def embed() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            ssltk.embed(arguments.model, arguments.images)

    seconds = alternate({"bare decoding": decoding, "bare forward": forward, "embed": embed}, arguments.rounds, 0)
    slower = max(seconds["bare decoding"], seconds["bare forward"])
    rows = [[name, f"{len(contents) / value:.1f}", f"{slower / value:.2f}"] for name, value in seconds.items()]
    print(table([f"{len(contents):,} images", "images a second", "against the slower bare one"], rows))


if __name__ == "__main__":
    main()
