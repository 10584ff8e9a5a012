from ssltk.data.sources.filenames import suffix_of  # noqa: F401  TRANSITION
