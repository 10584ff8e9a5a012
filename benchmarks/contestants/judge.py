"""Score anybody's trained encoder alike: lightly's kNN with k = 200, on centre crops of 32 px.

Usage: WEIGHTS TRAIN TEST DEVICE MOST_IMAGES SCORE_FILE. WEIGHTS is a folder: an export, or a checkpoint of ssltk.
"""

import sys
from itertools import islice
from pathlib import Path

import safetensors.torch
import torch
from lightly.utils.benchmarking import knn_predict
from timm.data import create_transform

from contestants import plain_torch
from contestants.job import Job
from measuring import use_cores
from ssltk.data.decoder import decode
from ssltk.data.sources import open_source
from ssltk.hardware.precision import choose_precision


def weights_in(folder: Path) -> dict[str, torch.Tensor]:
    if (folder / "model.safetensors").exists():
        return safetensors.torch.load_file(folder / "model.safetensors")
    state, prefix = torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True), "encoder.model."
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


@torch.no_grad()
def main(weights: str, train: str, test: str, device: str, most: str, score_file: str) -> None:
    use_cores()
    job = Job(device=device, precision=choose_precision("auto", device))
    encoder = plain_torch.encoder(job)
    encoder.load_state_dict(weights_in(Path(weights)))
    encoder.to(device, memory_format=torch.channels_last).eval()
    transform, classes = create_transform(job.size, crop_pct=1.0, interpolation="bicubic"), open_source(train).classes

    def features_of(images: str) -> tuple[torch.Tensor, torch.Tensor]:
        records, features, labels = iter(open_source(images).sample(int(most))), [], []
        while batch := list(islice(records, 64)):
            with plain_torch.autocast(job):
                features.append(encoder(torch.stack([transform(decode(x.content)) for x in batch]).to(device)))
            labels += [classes.index(x.label) for x in batch]
        return torch.nn.functional.normalize(torch.cat(features).float()), torch.tensor(labels, device=device)

    (bank, answers), (queries, truths) = features_of(train), features_of(test)
    k = min(200, len(bank))
    guesses = torch.cat([knn_predict(x, bank.T, answers, len(classes), k, 0.1)[:, 0] for x in queries.split(500)])
    Path(score_file).write_text(str((guesses == truths).double().mean().item()))


if __name__ == "__main__":
    main(*sys.argv[1:])
