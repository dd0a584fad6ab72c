"""Pure functions from log-probabilities to per-example losses."""

__all__: list[str] = []
