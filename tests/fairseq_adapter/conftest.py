import pytest

from support.fairseq_runs import preprocess


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return preprocess(tmp_path_factory.mktemp("data"))
