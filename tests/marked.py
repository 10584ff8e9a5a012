"""Small images with masks, and a model whose patches show them."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

COLOURS = np.array([[60, 60, 60], [220, 60, 60], [60, 80, 220]])
SMALL = {"views.size": 32, "train.threads": 1}


def scene(seed, height=24, width=32):
    """Noisy pixels and their classes: a red and a blue rectangle on grey."""
    random, classes = np.random.default_rng(seed), np.zeros((height, width), np.uint8)
    for index in (1, 2):
        top, left = random.integers(height - 10), random.integers(width // 2 - 8) + (index - 1) * width // 2
        classes[top : top + random.integers(7, 11), left : left + random.integers(6, 10)] = index
    return (COLOURS[classes] + random.normal(0, 12, (height, width, 3))).clip(0, 255).astype(np.uint8), classes


def save(file, pixels):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file)


def write_scenes(root, seeds, values=(0, 1, 2)):
    for seed in seeds:
        pixels, classes = scene(seed)
        save(f"{root}/images/{seed}.png", pixels)
        save(f"{root}/masks/{seed}.png", np.array(values, np.uint8)[classes])
    return root


def patch_model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 24, 4, 4))


def fit_briefly(patch):
    """The steps that real features need would take seconds."""
    for name, value in {"FOLDS": 2, "HEAD_STEPS": 25, "HEAD_RATE": 0.05, "REFINER_STEPS": 12}.items():
        patch.setattr(f"ssltk.tasks.segmenter.{name}", value)
    patch.setattr("ssltk.tasks.segmenter.PIXELS_TO_LEARN_FROM", 4000)
