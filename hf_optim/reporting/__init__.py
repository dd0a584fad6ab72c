"""Run records and model cards."""

__all__: list[str] = []
