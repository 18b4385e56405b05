import pytest

from tests.support.hidden_cluster import HiddenCluster


@pytest.fixture(scope="session")
def hidden_cluster(tmp_path_factory):
    """Its tests are in the xdist group "hidden", so that only one worker starts it.

    The last test of test_hidden_cluster.py leaves a broker dead, so the others must come before it.
    """
    with HiddenCluster(tmp_path_factory.mktemp("hidden")) as cluster:
        yield cluster
