"""`ssltk neighbours`: the images nearest to some queries."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from ssltk import console, files
from ssltk.commands.embed import embed_records, embed_source
from ssltk.commands.opening import open_model
from ssltk.data.decoding import Unreadable, decode
from ssltk.data.opening import open_source
from ssltk.data.records import Record
from ssltk.data.skipping import Skipped
from ssltk.errors import UserError
from ssltk.evaluation.extraction import Tap
from ssltk.evaluators.nearest import nearest
from ssltk.recipe.reading import Overrides

CELL, GAP = 128, 6
MOST_ON_SHEET = 50


def neighbours(
    model: str, source: str, queries: Sequence[str], k: int, sheet: Path, layer: str, overrides: Overrides
) -> None:
    """A query that is one of the source's own images is not its own neighbour."""
    if sheet.suffix.lower() != ".png":
        raise UserError(f"--sheet {sheet} must end in .png.")
    files.check_writable(sheet)
    asked = _find_queries(source, queries)
    opened = open_model(model, overrides)
    vectors = embed_records(opened, asked, layer, Skipped(0), len(asked)).plain(Tap(layer))
    found = embed_source(opened, source, layer)
    cosines, rows = nearest(found.plain(Tap(layer)), vectors, k + 1)
    lines = []
    print("query\trank\tcosine\timage")
    for query, record, values, others in zip(queries, asked, cosines.tolist(), rows.tolist(), strict=True):
        near = [(value, found.records[row]) for value, row in zip(values, others, strict=True)]
        near = [(value, other) for value, other in near if _identity(other) != _identity(record)][:k]
        for rank, (value, other) in enumerate(near, start=1):
            print("\t".join(map(console.printable, (query, str(rank), f"{value:.3f}", other.path or other.key))))
        lines.append([record, *(other for _, other in near[:MOST_ON_SHEET])])
    with files.replacing(sheet) as draft:
        _contact_sheet(lines[:MOST_ON_SHEET], source).save(draft, "PNG")
    console.say("sheet", f"{sheet}: a row for each query, which is on the left")


def _find_queries(source: str, queries: Sequence[str]) -> list[Record]:
    found = {query: Record(query, Path(query)) for query in queries if Path(query).is_file()}
    if missing := set(queries) - found.keys():
        for record in open_source(source, "flat").records():
            for query in missing & {record.key, record.path}:
                found.setdefault(str(query), record)
            if missing <= found.keys():
                break
    for query in queries:
        if query not in found:
            raise UserError(f"the query '{query}' is neither an image file nor a key in {source}.")
        try:
            decode(found[query].content, 1)
        except Unreadable as error:
            raise UserError(f"the query '{query}' cannot be read: {error}.") from None
    return [found[query] for query in queries]


def _identity(record: Record) -> object:
    return record.content.resolve() if isinstance(record.content, Path) else (record.shard, record.key)


def _contact_sheet(lines: list[list[Record]], source: str) -> Image.Image:
    contents = {_identity(record): record.content for line in lines for record in line if record.content}
    wanted = {_identity(record) for line in lines for record in line}
    if wanted - contents.keys():  # The bytes of a shard's images were not kept.
        contents |= {_identity(x): x.content for x in open_source(source, "flat").records() if _identity(x) in wanted}
    pitch = CELL + GAP
    sheet = Image.new("RGB", (max(map(len, lines)) * pitch + 4 * GAP, len(lines) * pitch + GAP), "white")
    for row, line in enumerate(lines):
        for column, record in enumerate(line):
            cell = ImageOps.pad(decode(contents[_identity(record)], CELL), (CELL, CELL), color="white")
            sheet.paste(cell, (GAP + column * pitch + 3 * GAP * bool(column), GAP + row * pitch))
    return sheet
