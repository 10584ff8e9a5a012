"""The `ssltk` command. Each subcommand imports what it needs when it runs, so that --help does not wait for torch."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ssltk.process import importing, reporting_errors

app = typer.Typer(
    help="Self-supervised image learning: train an encoder, judge it, and use it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe.")]
Model = Annotated[str, typer.Argument(help="A run folder, or a timm model's name such as resnet18.a1_in1k.")]
Images = Annotated[str, typer.Argument(help="A folder, a table, an archive, or shards as a path, pattern or URL.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A recipe's data key, such as data.root=scans, or views.size."),
]
FalseAlarms = Annotated[float, typer.Option(help="The share of good images to flag.")]
Layer = Annotated[str, typer.Option(help="A named layer, whose map is average-pooled.")]


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(help="A TOML file, or a shipped recipe's name such as byol_prelax.")],
    overrides: Overrides = None,
) -> None:
    """Train, evaluate and export an encoder.

    To begin: ssltk train adapt data.train=FOLDER. The same command resumes.
    """
    with importing():
        from ssltk import train
    train(recipe, overrides or ())
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


@app.command()
def pack(
    source: Images,
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    layout: Annotated[
        Literal["auto", "flat", "class", "domain", "domain/class", "class/domain"],
        typer.Option(help="What the folder's levels mean."),
    ] = "auto",
    max_side: Annotated[int | None, typer.Option(min=1, help="Shrink larger images to this, as JPEG.")] = None,
    shard_images: Annotated[int, typer.Option(min=1, help="The most images in one shard.")] = 10_000,
    max_skipped: Annotated[float, typer.Option(min=0, max=1, help="The share that may be unreadable.")] = 0.1,
    seed: Annotated[int, typer.Option(help="Of the shuffle.")] = 0,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as data.columns.path=scan.")
    ] = None,
) -> None:
    """Turn images into shuffled WebDataset shards with a manifest."""
    with importing():
        from ssltk.commands.pack import read_data_settings
        from ssltk.data import packer
    data = read_data_settings(settings or (), layout, max_skipped)
    packer.pack(source, out_dir, data.layout, max_side, shard_images, data.max_skipped, seed, data)


@app.command("eval")
def evaluate(model: Model, overrides: Overrides = None) -> None:
    """Score an encoder, on its own images or on others.

    Name others with data.train=PATH and data.val=PATH.
    """
    with importing():
        from ssltk.commands.eval import evaluate
    evaluate(model, overrides or ())


@app.command()
def embed(
    model: Model,
    source: Images,
    out: Annotated[Path, typer.Argument(metavar="OUT.npz", help="Gets the arrays keys and features.")],
    layer: Layer = "features",
    settings: Settings = None,
) -> None:
    """Write each image's features to a file."""
    with importing():
        from ssltk.commands.embed import embed
    embed(model, source, out, layer=layer, overrides=settings or ())


@app.command()
def neighbours(
    model: Model,
    source: Images,
    queries: Annotated[list[str], typer.Argument(metavar="QUERY...", help="Image files, or keys in SOURCE.")],
    k: Annotated[int, typer.Option("-k", "--k", min=1, help="Neighbours for each query.")] = 8,
    sheet: Annotated[Path | None, typer.Option(help="Where the contact sheet goes.  [default: neighbours.png]")] = None,
    layer: Layer = "features",
    settings: Settings = None,
) -> None:
    """List and draw the images nearest to each query."""
    with importing():
        from ssltk.commands.neighbours import neighbours
    neighbours(model, source, queries, k, sheet or True, layer=layer, overrides=settings or ())


@app.command()
def select(
    model: Model,
    source: Images,
    table: Annotated[Path, typer.Argument(metavar="TABLE.csv", help="Gets more rows. Its labels guide the choice.")],
    count: Annotated[int, typer.Option("-n", "--count", min=1, help="How many images to add.")] = 40,
    layer: Layer = "features",
    settings: Settings = None,
) -> None:
    """Choose the images most worth labelling.

    TABLE.html is a page to label them on.
    """
    with importing():
        from ssltk.commands.select import select
    select(model, source, table, count, layer=layer, overrides=settings or ())


@app.command()
def predict(
    model: Model,
    labelled: Annotated[str, typer.Argument(help="Images of which some have labels: class folders, or a table.")],
    source: Annotated[str, typer.Argument(help="The images to label. It may be the same as LABELLED.")],
    out: Annotated[Path, typer.Argument(metavar="OUT.csv", help="Gets the columns key, label and confidence.")],
    also: Annotated[list[str] | None, typer.Option(help="More labels, such as a filled-in OUT.next.csv.")] = None,
    layer: Layer = "features",
    settings: Settings = None,
) -> None:
    """Label every image, from a few that have labels.

    Beside OUT.csv it lists the given labels that it doubts, and the images to label next.
    """
    with importing():
        from ssltk.commands.predict import predict
    predict(model, [labelled, *(also or ())], source, out, layer=layer, overrides=settings or ())


@app.command()
def segment(
    model: Model,
    labelled: Annotated[str, typer.Argument(help="Images of which some have masks, as in masks/ beside images/.")],
    source: Annotated[str, typer.Argument(help="The images to segment.")],
    out: Annotated[Path, typer.Argument(help="A folder, which gets KEY.png for each image.")],
    settings: Settings = None,
) -> None:
    """Give every image a mask, from a few that have one.

    OUT.html shows overlays, and the IoU to expect.
    """
    with importing():
        from ssltk.commands.segment import segment
    segment(model, labelled, source, out, overrides=settings or ())


@app.command()
def anomalies(
    model: Model,
    normal: Annotated[str, typer.Argument(help="Good images.")],
    source: Annotated[str, typer.Argument(help="The images to check.")],
    out: Annotated[Path, typer.Argument(metavar="OUT.csv", help="Gets the columns key, score and flagged.")],
    false_alarms: FalseAlarms = 0.05,
    settings: Settings = None,
) -> None:
    """Flag the images that are unlike the good ones.

    OUT.html shows where, as heat maps.
    """
    with importing():
        from ssltk.commands.anomalies import anomalies
    anomalies(model, normal, source, out, false_alarms=false_alarms, overrides=settings or ())


@app.command()
def audit(
    model: Model,
    source: Images,
    out: Annotated[Path, typer.Argument(metavar="OUT.csv", help="Gets the columns key, problem, score and other.")],
    layer: Layer = "features",
    settings: Settings = None,
) -> None:
    """Find duplicates, leaks between splits, outliers and doubtful labels.

    OUT.html shows them side by side. No image is changed.
    """
    with importing():
        from ssltk.commands.audit import audit
    audit(model, source, out, layer=layer, overrides=settings or ())


@app.command()
def export(
    model: Model,
    out: Annotated[Path, typer.Argument(metavar="OUT.onnx", help="Takes pixels from 0 to 1, and gives features.")],
    labelled: Annotated[
        list[str] | None, typer.Option(metavar="SOURCE", help="Also give what these teach. May be repeated.")
    ] = None,
    source: Annotated[str | None, typer.Option(help="More images to learn from, as predict's SOURCE.")] = None,
    int8: Annotated[bool, typer.Option("--int8", help="Quantise it, if under 1% of the answers change.")] = False,
    domain: Annotated[str | None, typer.Option(help="For a model that aligns domains: the one it will see.")] = None,
    normal: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Give anomaly scores instead, against these good images.")
    ] = None,
    false_alarms: FalseAlarms = 0.05,
    layer: Layer = "features",
    settings: Settings = None,
) -> None:
    """Write the model as one ONNX file, checked with onnxruntime."""
    with importing():
        from ssltk.commands.export import export
    options: dict[str, Any] = {"layer": layer, "domain": domain, "normal": normal, "false_alarms": false_alarms}
    export(model, out, labelled or None, source=source, int8=int8, **options, overrides=settings or ())


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Finished run folders.")],
    page: Annotated[Path, typer.Option(help="Where the page goes.")] = Path("comparison.html"),
) -> None:
    """Set runs side by side, with the options that differ.

    Runs that differ only in their seed become one column, with a mean and a spread.
    """
    from ssltk.commands.compare import compare

    compare(runs, page)


@app.command()
def plugins(
    name: Annotated[str | None, typer.Argument(help="One component, to show it in full.")] = None,
    file: Annotated[list[Path] | None, typer.Option(help="A local plugin file to include.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Write the reference page.")] = False,
) -> None:
    """List the components, with their packages and options."""
    with importing():
        from ssltk.commands.plugins import describe
    print(describe(name, file or (), markdown))


def main(arguments: list[str] | None = None) -> None:
    with reporting_errors():
        app(arguments, prog_name="ssltk")
