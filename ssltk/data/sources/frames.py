"""pandas' objects as lists, in their order and without their index. pandas itself is never imported."""

from typing import Any


def is_frame(spec: object) -> bool:
    return hasattr(spec, "iloc") and hasattr(spec, "columns")


def by_position(values: Any) -> Any:
    """A Series, or a DataFrame of one column, as a list. A wider one becomes an array, and anything else stays."""
    if is_frame(values):
        return by_position(values.iloc[:, 0]) if len(values.columns) == 1 else values.to_numpy()
    if not hasattr(values, "isna"):
        return values
    return [None if missing else value for value, missing in zip(values.tolist(), values.isna(), strict=True)]


def rows_of(frame: Any) -> list[dict[str, Any]]:
    header = list(map(str, frame.columns))
    cells = [by_position(frame.iloc[:, position]) for position in range(len(header))]
    return [dict(zip(header, row, strict=True)) for row in zip(*cells, strict=True)]
