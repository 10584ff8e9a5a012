from ssltk.data.sources.folders import suffix_of  # noqa: F401  TRANSITION
