"""Find images and their labels, however they are kept. Each kind of source is one file that makes `Part`s."""

from ssltk.data.sources.dispatch import open_source
from ssltk.data.sources.indexed import Files
from ssltk.data.sources.parts import Part
from ssltk.data.sources.source import Source

__all__ = ["Files", "Part", "Source", "open_source"]
