from ssltk.data.sources.manifest import write_manifest  # noqa: F401  TRANSITION
