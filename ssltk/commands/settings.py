"""What a command is told: its MODEL and its overrides. From them it opens the images and the model."""

import os
from dataclasses import replace
from typing import Any

from torch import nn

from ssltk import console
from ssltk.contracts.encoder import FramingName
from ssltk.data.bands import RGB, Bands, bands_for, choose_bands
from ssltk.data.sources import Source, open_source
from ssltk.encoders.hidden_patches import check_divides
from ssltk.errors import OptionError, unknown
from ssltk.hardware.devices import choose_device
from ssltk.hardware.precision import choose_precision
from ssltk.inference.card import Card, ModelName
from ssltk.inference.framing import Framing
from ssltk.inference.model import Model
from ssltk.recipe.data_settings import DataSettings
from ssltk.recipe.marks import Mark
from ssltk.recipe.merge import leaves
from ssltk.recipe.options import Option
from ssltk.recipe.reader import MergedRecipe, Overrides, parse_overrides
from ssltk.recipe.settings import Data, keys_marked, marks_of


class Settings(DataSettings):
    """A run's own plugin files are never run: a folder that somebody sent is data. Name them again in `plugins`.

    `precision` is the command's own, unless the overrides name another.
    """

    def __init__(self, model: ModelName, overrides: Overrides = (), precision: str = "auto") -> None:
        self.changes = parse_overrides(overrides)
        for key, _ in leaves(self.changes):
            if Mark.INFERENCE not in marks_of(key):
                known = keys_marked(Mark.INFERENCE)
                raise OptionError(key, f"nothing is trained here, so this is an {unknown('key', key, known)}")
        self.card = Card(model)
        self._loaded: dict[tuple[Bands | None, tuple[int, int] | None, bool], Model] = {}
        self.inherited = MergedRecipe({"data": {"align_domains": bool(self.card.domain_means)}})
        if run := self.card.named_run:
            stored = run.stored()
            # The export has the bands that these led to. What is left in them is what the command asks for.
            data = {key: value for key, value in stored.table["data"].items() if key not in ("channels", "range")}
            self.inherited = MergedRecipe({"data": data}, stored.origins)
        self.inherited.table["train"] = {"precision": precision}
        merged = self.inherited.changed(self.changes, None)
        with merged.locating():
            super().__init__(merged)
            self.device = choose_device(self.train.device)
            self.size = self._option("views", "size", int | None, None)
            self.layers = self._option("encoder", "layers", tuple[str, ...], ())
            self.framing = self._option("encoder", "framing", FramingName, None)

    def open(
        self, spec: Any, *, labelled: bool = False, split: str | None = "train", domains_by: str | None = None
    ) -> Source:
        """How a run's own set is laid out says nothing about another, which is read by the overrides alone.

        `split` is what to take of a labelled one. `domains_by` is a layout by which to look for domains, where the
        overrides name none.
        """
        data = self.data
        if not any(same_place(spec, own) for own in (data.train, data.val)):
            names = [key.removeprefix("data.") for key in keys_marked(Mark.OF_ONE_SET)]
            data = replace(data, **{x: getattr(Data(), x) for x in names if x not in self.changes.get("data", {})})
        if labelled:
            return open_source(spec, data.layout, data, split)
        labels = ("label", "labels", "value", "mask")
        data = replace(data, columns={role: column for role, column in data.columns.items() if role not in labels})
        if domains_by:
            return open_source(spec, domains_by if data.layout == "auto" else data.layout, data, split=None)
        if not data.align_domains:
            return open_source(spec, "flat" if data.layout == "auto" else data.layout, data, split=None)
        source = open_source(spec, data.layout, data, split=None)
        known = self.card.domain_means.keys()
        if data.layout == "auto" and source.counted and not source.domains and known & set(source.classes):
            return open_source(spec, "domain", data, split=None)
        return source

    def load(self, bands: Bands | None, frame: tuple[int, int] | None = None, any_size: bool = False) -> Model:
        """For images of some `bands`, or by default of its own. A `frame`'s height and width show whole images."""
        if (key := (bands, frame, any_size)) not in self._loaded:
            self._loaded[key] = self._load(bands or self.card.bands, frame, any_size or bool(frame))
        return self._loaded[key]

    def _load(self, bands: Bands | None, frame: tuple[int, int] | None, any_size: bool) -> Model:
        size, channels = max(frame) if frame else self.size, bands.count if bands else None
        with self.merged.locating():
            encoder = self.card.build(size, channels, layers=self.layers, any_size=any_size, registry=self.registry)
            encoder.framing = self.framing or encoder.framing
            framing = Framing(*frame, interpolation=encoder.interpolation) if frame else None
            if frame and encoder.patch_size:
                check_divides(encoder.patch_size, min(frame), "the frame has a side of")
        precision = choose_precision(self.train.precision, self.device.type)
        return Model(encoder, bands or RGB, self.device, precision, framing)

    def bands_for(self, source: Source) -> Bands:
        """Those that the model recorded, and otherwise the source's own."""
        recorded, data = self.card.bands, self.data
        if recorded and not (data.channels or data.range):
            return bands_for(recorded, source)
        if recorded and recorded.ranges and not data.channels and data.range != "image":
            data = replace(data, channels=recorded.channels)
        with self.merged.locating():
            bands = choose_bands(source, data)
        if recorded and bands.count != recorded.count:
            problem = f"this model was trained on {recorded.count} channels, and {bands.count} are chosen."
            raise OptionError("data.channels", problem)
        if bands != RGB:
            console.say("bands", str(bands))
        if not recorded and bands.count != 3 and not isinstance(self.card.name, nn.Module):
            fix = "To choose three, set data.channels=[R,G,B]"
            console.say("note", f"the model's first layer is spread over {bands.count} bands that it never saw. {fix}")
        return bands

    def _option(self, table: str, name: str, kind: Any, default: Any) -> Any:
        given = self.table_at(table)
        return Option(name, kind, default).validate(given[name], f"{table}.{name}") if name in given else default


def same_place(one: Any, other: Any) -> bool:
    places = [x for x in (one, other) if isinstance(x, str | os.PathLike)]
    return len(places) == 2 and os.path.realpath(one) == os.path.realpath(other)
