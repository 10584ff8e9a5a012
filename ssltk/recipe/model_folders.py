"""The one test of whether a model's name is a folder: a run's, or an export's."""

import os
from pathlib import Path

LOCAL = "local-dir:"


def weights_folder(name: str, beside: Path = Path()) -> Path | None:
    """Where the weights are, or will be once the run has finished. A relative name starts at `beside`."""
    path = beside / os.path.expanduser(name.removeprefix(LOCAL))
    if os.path.isfile(path / "recipe.toml"):
        return path / "encoder"
    return path if any(os.path.isfile(path / file) for file in ("config.json", "model.safetensors")) else None
