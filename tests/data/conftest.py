import pytest


@pytest.fixture(autouse=True)
def _own_cache_and_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_OPTIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
