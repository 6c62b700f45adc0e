import pytest

from tests.support.vision import save_tiny_vlm


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return save_tiny_vlm(tmp_path_factory.mktemp("qwen3_vl"), "qwen3_vl")
