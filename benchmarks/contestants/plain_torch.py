"""What the peers leave to their user: the encoder, the images and the loader."""

from collections.abc import Callable
from glob import glob
from pathlib import Path

import joblib
import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler

import ssltk.models  # noqa: F401 - so that everybody trains the same encoder
from contestants.job import Job

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def encoder(job: Job) -> torch.nn.Module:
    torch.manual_seed(job.seed)
    torch.backends.cudnn.benchmark = job.tuned
    return timm.create_model(job.model, num_classes=0, **job.model_args)


def layout(job: Job) -> torch.memory_format:
    return torch.channels_last if job.tuned else torch.contiguous_format


def autocast(job: Job) -> torch.autocast:
    return torch.autocast(job.device, DTYPES.get(job.precision), enabled=job.precision in DTYPES)


def save(model: torch.nn.Module, job: Job) -> None:
    """Where a run of ssltk's has its weights."""
    Path(job.output, "encoder").mkdir()
    weights = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
    safetensors.torch.save_file(weights, Path(job.output, "encoder", "model.safetensors"))


class Arrays(Dataset):
    def __init__(self, file: str, transform: Callable) -> None:
        self.pixels, self.transform = np.load(file), transform

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> object:
        return self.transform(Image.fromarray(self.pixels[index]))


def loader(job: Job, transform: Callable) -> DataLoader:
    """It never runs out, so that no time goes on restarting workers between epochs."""
    options = {"num_workers": _workers(job), "pin_memory": job.tuned and job.device == "cuda", "drop_last": True}
    if job.arrays:
        images = Arrays(job.arrays, transform)
        return DataLoader(images, job.batch_size, sampler=RandomSampler(images, num_samples=10**9), **options)
    import webdataset

    stream = webdataset.WebDataset(sorted(glob(job.shards)), resampled=True, shardshuffle=False)
    stream = stream.shuffle(1000).decode("pil").to_tuple("jpg;png")
    return DataLoader(stream.compose(lambda pairs: (transform(x) for (x,) in pairs)), job.batch_size, **options)


def _workers(job: Job) -> int:
    """Both peers' examples start 8. On a CPU, workers take their cores from the model."""
    if job.task == "views" and job.device == "cpu":
        return 0  # These figures are for one core.
    if not job.tuned:
        return 8
    return joblib.cpu_count() - 1 if job.device == "cuda" else joblib.cpu_count() // 4
