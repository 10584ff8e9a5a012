from ssltk.data.sources import open_source  # noqa: F401  TRANSITION
