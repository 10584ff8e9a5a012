"""`ssltk audit` on known duplicates, beside imagededup and cleanvision if they are installed. And its time by size."""

import argparse
import contextlib
import importlib.util
import io
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch

import ssltk
from duplicate_sets import Pairs, altered_copies, cifair
from measuring import table
from ssltk.data.records import Record
from ssltk.inference.features import FeatureTable
from ssltk.inference.framing import THUMBNAIL
from ssltk.inference.neighbours import connected
from ssltk.tasks.audit import audit

Finder = Callable[[Path], list[list[str]]]
"""From a folder to lists of the files in it that belong together."""


def finders(model: str, peers_model: str) -> Iterator[tuple[str, Finder]]:
    """Each with its default cut. imagededup's CNN gets a model of timm's, so that all weights come from one hub."""
    yield "ssltk", lambda folder: ssltk.audit(model, folder).groups
    if importlib.util.find_spec("imagededup"):
        from imagededup.methods import CNN, PHash
        from imagededup.utils import CustomModel

        network = timm.create_model(peers_model, pretrained=True, num_classes=0).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        cnn = CNN(verbose=False, model_config=CustomModel(peers_model, network, transform))
        yield "imagededup, PHash", partial(by_imagededup, PHash(verbose=False), num_enc_workers=1, num_dist_workers=1)
        yield "imagededup, CNN", partial(by_imagededup, cnn, num_sim_workers=1)
    if importlib.util.find_spec("cleanvision"):
        yield "cleanvision", by_cleanvision


def by_imagededup(method, folder: Path, **workers: int) -> list[list[str]]:
    return [[name, *others] for name, others in method.find_duplicates(image_dir=str(folder), **workers).items()]


def by_cleanvision(folder: Path) -> list[list[str]]:
    from cleanvision import Imagelab

    lab, kinds = Imagelab(data_path=str(folder), verbose=False), ("exact_duplicates", "near_duplicates")
    lab.find_issues({kind: {} for kind in kinds}, n_jobs=1, verbose=False)
    return [[Path(file).name for file in found] for kind in kinds for found in lab.info[kind]["sets"]]


def scores(found: list[list[str]], known: Pairs, folder: Path) -> list[str]:
    """The share of each kind of pair that is in one group. And that of the unpaired images which are in any."""
    rows = {file.name: row for row, file in enumerate(folder.iterdir())}
    groups = connected(len(rows), np.array([(rows[x[0]], rows[y]) for x in found for y in x], int).reshape(-1, 2))
    recalls = [np.mean([groups[rows[a]] == groups[rows[b]] for a, b in pairs]) for pairs in known.values()]
    unpaired = [rows[name] for name in rows.keys() - {name for pairs in known.values() for x in pairs for name in x}]
    linked = np.mean(np.bincount(groups)[groups[unpaired]] > 1)
    return [" / ".join(f"{100 * x:.0f}" for x in recalls), f"{100 * linked:.1f}"]


def at_scale(images: int) -> list[str]:
    """Made-up features of ten classes, with made-up thumbnails. One image in a hundred is another with noise."""
    torch.manual_seed(0)
    labels, digests, copies = torch.arange(images) % 10, np.arange(images), images // 1000 * 10
    vectors = (torch.randn(images, 32) @ torch.randn(32, 384)).add_(4 * torch.randn(10, 384)[labels])
    coarse = torch.randint(256, (images, 1, 12, 12), dtype=torch.uint8)
    thumbnails = torch.nn.functional.interpolate(coarse, THUMBNAIL, mode="bilinear")[:, 0]
    vectors[-copies:], thumbnails[-copies:] = (
        vectors[:copies] + torch.randn(copies, 384),
        thumbnails[:copies].roll(1, 2),
    )
    records = [Record(str(row), b"", label=str(label)) for row, label in enumerate(labels.tolist())]
    found, began = FeatureTable(records, vectors, digests, digests, thumbnails=thumbnails), time.process_time()
    groups = audit(found, [0] * images, np.ones(images, bool)).groups
    seconds, peak = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return [f"{images:,}", f"{seconds:.0f}", f"{peak:.1f}", f"{len(groups):,} of {copies:,}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="*", help="of JPEG files, of which altered copies are made")
    parser.add_argument("--cifair", type=Path, nargs=2, metavar=("SHARDS", "PAIRS.csv"))
    parser.add_argument("--images", type=int, default=600, help="of each set")
    parser.add_argument("--model", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--peers-model", default="resnet18.a1_in1k")
    parser.add_argument("--scale", type=int, nargs="*", default=[], metavar="IMAGES", help="in rising order")
    arguments = parser.parse_args()
    if arguments.scale:
        print(table(["images", "processor seconds", "peak GB", "pairs found"], list(map(at_scale, arguments.scale))))
    sets = {str(folder): partial(altered_copies, folder) for folder in arguments.folders}
    sets |= {"ciFAIR": partial(cifair, *arguments.cifair)} if arguments.cifair else {}
    rows, methods = [], dict(finders(arguments.model, arguments.peers_model)) if sets else {}
    for name, make in sets.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            known = make(Path(folder), arguments.images, 0)
            rows += [[name, x, *scores(find(Path(folder)), known, Path(folder))] for x, find in methods.items()]
    if rows:
        print(table(["set", "by", "% found (shrunk / shifted / mirrored)", "% of the others linked"], rows))


if __name__ == "__main__":
    main()
