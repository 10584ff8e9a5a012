"""`python -m ssltk.data.download`: get CIFAR-10 and Imagenette, laid out as their recipes expect."""

import argparse
import io
import tempfile
from collections.abc import Sequence
from hashlib import file_digest
from pathlib import Path
from shutil import copyfileobj

import numpy as np
from einops import rearrange
from PIL import Image
from webdataset import TarWriter

from ssltk import console
from ssltk.data.sources import remote, tars
from ssltk.errors import UserError

ARCHIVES = {
    "cifar10": ("https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"),
    "imagenette": ("https://s3.amazonaws.com/fast-ai-imageclas/imagenette2.tgz", "fe2fc210e6bb7c5664d602c3cd71e612"),
}
"""Each set's URL and MD5."""
_CIFAR_SHARDS = {"test_batch.bin": "test-0.tar"} | {f"data_batch_{n + 1}.bin": f"train-{n}.tar" for n in range(5)}


def download(name: str, folder: Path) -> None:
    """Write `folder/name`, which appears only when it is whole. One that exists is left as it is."""
    target, (url, checksum) = folder / name, ARCHIVES[name]
    if target.exists():
        console.say("kept", f"{target} exists already")
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{name}.", dir=folder) as scratch:
        archive, unpacked = Path(scratch, "archive.tgz"), Path(scratch, name)
        console.say("downloading", url)
        with remote.open_bytes(url) as stream, archive.open("w+b") as file:
            copyfileobj(stream, file)
            file.seek(0)
            if file_digest(file, "md5").hexdigest() != checksum:
                raise UserError(f"{url} does not have its published checksum. Try again.")
        unpacked.mkdir()
        (_write_cifar10 if name == "cifar10" else _write_imagenette)(archive, unpacked)
        unpacked.rename(target)
    console.say("wrote", str(target))


def _write_cifar10(archive: Path, folder: Path) -> None:
    """Each row of a batch is a label's byte, and then the red, green and blue planes."""
    for member in tars.members(str(archive), lambda name: name.endswith(".bin")):
        if shard := _CIFAR_SHARDS.get(Path(member.name).name):
            rows = np.frombuffer(member.content, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
            images = rearrange(rows[:, 1:], "n (c h w) -> n h w c", c=3, h=32)
            with (
                (folder / shard).open("wb") as file,
                TarWriter(file, encoder=False, mtime=0, format="USTAR_FORMAT") as writer,
            ):
                for index, (image, label) in enumerate(zip(images, rows[:, 0], strict=True)):
                    png = io.BytesIO()
                    Image.fromarray(image).save(png, "PNG")
                    key = f"{Path(shard).stem}-{index:05d}"
                    writer.write({"__key__": key, "png": png.getvalue(), "cls": str(label).encode()})


def _write_imagenette(archive: Path, folder: Path) -> None:
    for member in tars.members(str(archive), lambda name: name.endswith(".JPEG")):
        if member.content:
            file = folder.joinpath(*member.name.split("/")[-3:])  # split/class/image
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(member.content)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m ssltk.data.download", description="Get a recipe's images.")
    parser.add_argument("sets", nargs="+", choices=list(ARCHIVES))
    parser.add_argument("--folder", type=Path, default=Path("data"), help="where to put them (default: data)")
    options = parser.parse_args(arguments)
    try:
        for name in options.sets:
            download(name, options.folder)
    except (UserError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
