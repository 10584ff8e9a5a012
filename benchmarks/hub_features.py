"""How far ssltk's features lie from transformers' own, on the same pixels and from the same files."""

import argparse
from pathlib import Path

import torch
import transformers
from PIL import Image

import ssltk
from measuring import table
from ssltk.inference.card import load_encoder


@torch.no_grad()
def row(name: str, files: list[Path]) -> list[object]:
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    prepared = processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")["pixel_values"]
    expected = transformers.AutoModel.from_pretrained(name)(prepared).pooler_output.flatten(1)
    mean, deviation = (torch.tensor(values)[:, None, None] for values in (processor.image_mean, processor.image_std))
    same_pixels = load_encoder(name)(prepared * deviation + mean)["features"]
    model = ssltk.load(name)
    same_files = torch.cat([torch.from_numpy(model.features(file).features) for file in files])
    largest, share = (same_pixels - expected).abs().max(), (same_files - expected).norm() / expected.norm()
    return [name, f"{largest:.0e}", f"{share:.2%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--models", nargs="+", default=["facebook/dinov2-small", "microsoft/resnet-50"])
    arguments = parser.parse_args()
    rows = [row(name, arguments.files) for name in arguments.models]
    print(table(["model", "largest difference on the same pixels", "relative distance from the files"], rows))


if __name__ == "__main__":
    main()
