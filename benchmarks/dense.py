"""`ssltk segment` and `ssltk anomalies`, against the true masks. Times are processor seconds on one thread.

python benchmarks/dense.py segment FOLDER...    each has train/ and val/, with images/ and masks/
python benchmarks/dense.py adapt FOLDER...      the verdict on a recipe that trains on more/images
python benchmarks/dense.py onnx FOLDER TILES    the exported files against the commands
python benchmarks/dense.py large FOLDER         an image of 10,000 px a side, made of val's
python benchmarks/dense.py anomalies TILES      in MVTec's layout
python benchmarks/dense.py patchcore TILES      needs anomalib
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix, roc_auc_score

import ssltk
from measuring import run, table, use_cores
from ssltk.commands import segment
from ssltk.commands.dense import masked, normal
from ssltk.commands.deployments.onnx_file import runner
from ssltk.inference.groups import groups
from ssltk.inference.patch_reader import PatchReader, table_of
from ssltk.tasks.anomalies import fit_detector

ONE = {"train.threads": 1}
MAP_SIDE, SPLITS, FITTED, UNSEEN, ONNX_IMAGES = 128, 10, 60, 40, 6


def segmenting(model: str, folders: list[Path], split: str) -> str:
    rows = []
    for folder in folders:
        times = [time.process_time()]

        def timed(*arguments, times=times):
            learned = masked.learn_masks(*arguments)
            times.append(time.process_time())
            return learned

        with mock.patch.object(segment, "learn_masks", timed):
            found = ssltk.segment(model, folder / "train", folder / split / "images", overrides=ONE)
        each = (time.process_time() - times[1]) / len(found.keys)
        truths = [Image.open(folder / split / "masks" / f"{Path(key).stem}.png") for key in found.keys]
        true, given = (np.concatenate([np.ravel(mask) for mask in masks]) for masks in (truths, found.masks))
        counts = confusion_matrix(true, given, labels=[int(name) for name in found.iou])
        miou = np.mean(counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal()))
        rows.append([folder.name, f"{miou:.1%}", f"{found.miou:.1%}", f"{times[1] - times[0]:.0f}", f"{each:.1f}"])
        print(rows[-1], flush=True)
    return table(["set", "mIoU", "promised", "to load and fit", "an image"], rows)


def adapting(model: str, folders: list[Path], recipe: str, overrides: list[str]) -> str:
    rows = []
    for folder in folders:
        sets = [f"data.train={folder}/more/images", f"evaluation.train={folder}/train", f"evaluation.val={folder}/val"]
        with tempfile.TemporaryDirectory() as scratch:
            others = [f"encoder.model={model}", f"output={scratch}/run", "train.threads=1", "evaluation.report=false"]
            scores = ssltk.train(recipe, [*sets, *others, *overrides])["segmentation"]
        interval = " to ".join(f"{100 * end:+.1f}" for end in scores["interval"])
        rows.append([folder.name, f"{scores['untrained']['miou']:.1%}", f"{scores['miou']:.1%}", interval])
    return table(["set", "the start", recipe, "95% interval"], rows)


def exported(model: str, folders: list[Path]) -> str:
    """Each image is prepared with Pillow, as the manual says."""
    import onnx

    def outputs(file: Path, image: Path) -> list[torch.Tensor]:
        height, width = (x.dim_value for x in onnx.load(file).graph.input[0].type.tensor_type.shape.dim[2:])
        pixels = np.array(Image.open(image).convert("RGB").resize((width, height), Image.Resampling.BICUBIC))
        return runner(file.read_bytes())(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)

    masks, tiles = folders
    images, parts = sorted(masks.glob("val/images/*"))[:ONNX_IMAGES], sorted(tiles.glob("test/*/*"))
    good, parts = sorted(tiles.glob("train/good/*"))[:ONNX_IMAGES], parts[:: len(parts) // ONNX_IMAGES]
    drawn = [{"image": x, "mask": masks / f"train/masks/{x.stem}.png"} for x in sorted(masks.glob("train/images/*"))]
    with tempfile.TemporaryDirectory() as scratch:
        few, same = Path(scratch, "few.csv"), []
        few.write_text("path,mask\n" + "".join(f"{x['image'].absolute()},{x['mask'].absolute()}\n" for x in drawn[:3]))
        file = ssltk.export(model, Path(scratch, "masks.onnx"), few, overrides=ONE)
        found = ssltk.segment(model, few, images, overrides=ONE)
        values = np.array([int(name) for name in found.iou])
        for image, mask in zip(images, found.masks, strict=True):
            stretched = torch.nn.functional.interpolate(outputs(file, image)[1], mask.shape, mode="bilinear")
            same.append(np.mean(values[stretched[0].argmax(0)] == mask))
        file = ssltk.export(model, Path(scratch, "scores.onnx"), normal=good, overrides=ONE)
        scores = ssltk.anomalies(model, good, parts, overrides=ONE).scores
        gaps = [abs(float(outputs(file, part)[0]) / score - 1) for part, score in zip(parts, scores, strict=True)]
    return table(["equal pixels, at worst", "scores' gap, at worst"], [[f"{min(same):.2%}", f"{max(gaps):.2%}"]])


def large(model: str, folders: list[Path], overrides: list[str]) -> str:
    images, mosaic = [Image.open(x) for x in sorted(folders[0].glob("val/images/*"))], Image.new("RGB", (10_000,) * 2)
    corners = [(x, y) for x in range(0, 10_000, images[0].width) for y in range(0, 10_000, images[0].height)]
    for index, corner in enumerate(corners):
        mosaic.paste(images[index % len(images)], corner)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "in").mkdir()
        mosaic.save(Path(scratch, "in/large.jpg"))
        del mosaic
        command = [sys.executable, "-c", "from ssltk.cli import main; main()", "segment", model, folders[0] / "train"]
        cost = run(
            [
                *command,
                Path(scratch, "in"),
                Path(scratch, "out"),
                *(f"--set={x}" for x in ["train.threads=1", *overrides]),
            ]
        )
    return table(["peak memory", "wall seconds"], [[f"{cost.peak_bytes / 1e9:.2f} GB", f"{cost.seconds:.0f}"]])


def aurocs(folder: Path, files: list[Path], scores, maps) -> list[str]:
    """Every map and mask is stretched to one square."""
    faulty, square = [file.parent.name != "good" for file in files], (MAP_SIDE, MAP_SIDE)
    truths = np.zeros((len(files), *square), bool)
    for row in np.flatnonzero(faulty):
        mask = folder / "ground_truth" / files[row].parent.name / f"{files[row].stem}_mask.png"
        truths[row] = np.asarray(Image.open(mask).convert("L").resize(square, Image.Resampling.NEAREST)) > 127
    heats = np.stack([Image.fromarray(heat).resize(square, Image.Resampling.BILINEAR) for heat in maps])
    return [f"{roc_auc_score(faulty, scores):.1%}", f"{roc_auc_score(truths.ravel(), heats.ravel()):.1%}"]


def detecting(model: str, folders: list[Path]) -> str:
    """The good images' patches are kept as the command reads them, and then split anew, by group."""
    folder, good, read = folders[0], [], PatchReader.read

    def keeping(reader, images):
        for image, patches in read(reader, images):
            if Path(image.record.content).parent.name == "good":
                good.append((image, patches.half(), reader.widths))
            yield image, patches

    started = time.process_time()
    with mock.patch.object(normal.PatchReader, "read", keeping):
        found = ssltk.anomalies(model, folder, folder, overrides=ONE)
    seconds, files = time.process_time() - started, [folder / "test" / key.removeprefix("test/") for key in found.keys]
    row = [*aurocs(folder, files, found.scores, found.maps), f"{seconds:.0f}"]
    print(row, flush=True)
    images, patches, widths = zip(*good, strict=True)

    def groups_of(rows):
        means = [patches[row].float().mean((0, 1)) for row in rows]
        return groups(table_of([images[row] for row in rows], means), labels=np.zeros(len(rows), np.int64))

    owners, shares = groups_of(range(len(images))), []
    for seed in range(SPLITS):
        order = np.argsort(np.random.default_rng(seed).permutation(len(images))[owners], kind="stable")
        fitted, unseen = order[:FITTED], order[-UNSEEN:]
        fit = fit_detector([patches[x] for x in fitted], groups_of(fitted), widths[0], 0.05, torch.device("cpu"))
        shares.append(np.mean([fit.detector(patches[x].float()[None])[0] > fit.detector.threshold for x in unseen]))
        print(f"split {seed}: {shares[-1]:.1%}", flush=True)
    return table(["by image", "by pixel", "seconds", "false alarms"], [[*row, f"{np.mean(shares):.1%}"]])


@torch.no_grad()
def patchcore(model: str, folders: list[Path]) -> str:
    """With anomalib's defaults, but for the paper's coreset of 1%, which takes a tenth of the time."""
    from anomalib.models import Patchcore

    folder, started = folders[0], time.process_time()
    torch.manual_seed(0)
    peer, transform = Patchcore(model).model, Patchcore.configure_pre_processor().transform

    def pixels(file: Path) -> torch.Tensor:
        return transform(torch.from_numpy(np.array(Image.open(file).convert("RGB"))).permute(2, 0, 1)[None] / 255)

    peer.train()
    for file in sorted(folder.glob("train/good/*")):
        peer(pixels(file))
    peer.subsample_embedding(0.01)
    files = sorted(folder.glob("test/*/*"))
    found = [peer.eval()(pixels(file)) for file in files]
    seconds, scores = time.process_time() - started, [float(x.pred_score) for x in found]
    row = aurocs(folder, files, scores, [x.anomaly_map[0, 0].numpy() for x in found])
    return table(["by image", "by pixel", "seconds"], [[*row, f"{seconds:.0f}"]])


JOBS = {"segment": segmenting, "onnx": exported, "large": large, "anomalies": detecting, "patchcore": patchcore}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=[*JOBS, "adapt"])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--recipe", default="adapt_dense")
    parser.add_argument("--set", action="append", default=[], help="a setting, for adapt and large")
    parser.add_argument("--split", default="val", help="that segment scores")
    arguments = parser.parse_args()
    JOBS["adapt"] = partial(adapting, recipe=arguments.recipe, overrides=arguments.set)
    JOBS["segment"] = partial(segmenting, split=arguments.split)
    JOBS["large"] = partial(large, overrides=arguments.set)
    use_cores(1)
    print(JOBS[arguments.job](arguments.model, arguments.folders))
