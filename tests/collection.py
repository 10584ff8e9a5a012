"""Made-up images, shards and recipes that the tests share."""

import csv
import io
import json
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import ssltk
from ssltk.training.objective import untimed

ROOT = Path(__file__).parent.parent
PRELAX = [
    "views.rotated=true",
    *(f"constraints.{name}={{}}" for name in ("r2s", "r3s", "augmentation_pl", "rotation_pl")),
]
TINY = """
[data]
train = "train"
val = "val"

[views]
size = 16

[encoder]
model = "resnet10t"
args = { channels = [8, 8, 16, 16], stem_width = 8 }

[head]
name = "byol"
hidden_dim = 16
projection_dim = 8

[evaluators]
knn = { k = 5 }

[evaluation]
report = false

[optimizer]
name = "adamw"
lr = 0.003

[train]
steps = 4
batch_size = 8
log_every = 2
threads = 1
precision = "fp32"
"""


def write_collection(root, each, seed, domains=("day", "night"), classes=("across", "down", "plain")):
    """Faint stripes of any phase, under a random brightness and colour: an untrained encoder gets about 60% right."""
    rng = np.random.default_rng(seed)
    for tint, domain in enumerate(domains):
        for kind, name in enumerate(classes):
            (root / domain / name).mkdir(parents=True)
            for index in range(each):
                wave = np.sin(np.arange(20)[:, None, None] * np.pi / 3 + rng.uniform(0, 2 * np.pi))
                pattern = (wave, wave.transpose(1, 0, 2), 0)[kind] * rng.uniform(25, 50)
                colour = rng.uniform(60, 150) + rng.uniform(0, 30, 3) + 40 * np.eye(3)[tint]
                pixels = pattern + colour + rng.normal(0, 10, (20, 20, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / domain / name / f"{index}.png")


def photo(width=64, height=48, seed=0):
    """Smooth and colourful, and like itself under no turn or flip."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def numbered(number):
    """A PNG whose colour spells a number, which `numbers_in` reads back from a batch."""
    return encoded(Image.new("RGB", (4, 4), (number // 256, number % 256, 0)))


def numbers_in(batch):
    return (batch.pixels[:, 0, 0, 0].long() * 256 + batch.pixels[:, 1, 0, 0]).tolist()


def write_tar(file, members, mode="w"):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, mode) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return str(file)


def write_numbered_shards(folder, sizes, domain_of=None):
    start = 0
    for index, size in enumerate(sizes):
        members = {}
        for number in range(start, start + size):
            members[f"{number}.png"] = numbered(number)
            if domain_of:
                members[f"{number}.json"] = json.dumps({"domain": domain_of(number)}).encode()
        write_tar(Path(folder) / f"{index}.tar", members)
        start += size
    return str(folder)


def metrics_of(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def same_weights(one, other):
    first, second = (load_file(Path(run) / "encoder" / "model.safetensors") for run in (one, other))
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def given_step(head=None, domains=None, views=None, progress=0.0, **cached):
    """A step whose forward passes are given outright, as in projection={"x1": tensor}."""
    prefixes = {"features": "layer:features", "maps": "layer:map"}
    cache = {f"{prefixes.get(kind, kind)}:{view}": x for kind, by_view in cached.items() for view, x in by_view.items()}
    count = len(next(iter(cache.values())))
    model = SimpleNamespace(encoder=None, head=head or ssltk.Head(), groups={}, dtype=torch.float32, timed=untimed)
    model.domain_count = 0 if domains is None else max(int(domains.max()) + 1, 2)
    model.generator, model.kept_layers = torch.Generator().manual_seed(0), None
    domains = torch.full((count,), -1) if domains is None else domains
    return ssltk.Step(model, views or {}, torch.arange(count) % 3, domains, torch.tensor(progress), cache=cache)


class Trap:
    """Unpickling it makes a file."""

    def __reduce__(self):
        return open, ("owned", "w")


def read_csv(file):
    with open(file, encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def fill_in(file, label_of):
    """Give each row of a table its key's label, as a person would."""
    rows = [row | {"label": row["label"] or label_of(row["key"])} for row in read_csv(file)]
    with open(file, "w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def patterns(labels, seed=0):
    """Noisy images of 8 px, each with its class's pattern."""
    looks = np.random.default_rng(99).uniform(64, 192, (max(labels) + 1, 4, 4, 3)).repeat(2, 1).repeat(2, 2)
    noise = np.random.default_rng(seed).normal(0, 40, (len(labels), 8, 8, 3))
    return (looks[labels] + noise).clip(0, 255).astype(np.uint8)


def write_patterns(folder, labels, seed=0):
    """Loose images, whose names begin with their class."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(patterns(labels, seed)):
        Image.fromarray(image).save(f"{folder}/{labels[index]}_{index}.png")
