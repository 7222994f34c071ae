import pytest

from fastbatch.comparing import race


@pytest.fixture
def no_plans(monkeypatch):
    """Leaves out the rows of planned batches, which take most of the time."""
    rows = race._first_rows
    monkeypatch.setattr(race, "_first_rows", lambda trainer: rows(trainer)[:2])
