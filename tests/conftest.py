import gc
import os
import signal

import hypothesis
import pytest

from tests.support.credentials import SecuredStandalone
from tests.support.pulsar import TRANSACTIONS, Standalone, skip_without_java
from tests.support.shared_broker import shared_standalone
from tests.support.waiting import Events

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# The tests are too short to repay a JVM's optimising compiler or its concurrent collector, and
# verifying Pulsar's classes takes a fifth of a broker's start.
os.environ.setdefault(
    "PULSAR_JAVA_OPTIONS",
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-PrintWarnings "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote",
)

# By default a broker looks at its cache every 10 ms, which is a third of its CPU while it is idle.
CALM_CACHE = "managedLedgerCacheEvictionIntervalMs=1000"

# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_collection_finish():
    # Thousands of tests and their modules live for the whole run, and scanning them at each
    # collection takes a tenth of its CPU.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("pulsar"):
        skip_without_java()


@pytest.fixture(scope="session")
def standalone(tmp_path_factory):
    """One real broker, which the tests of all workers use at once."""
    ours = tmp_path_factory.getbasetemp()
    common = ours.parent if "PYTEST_XDIST_WORKER" in os.environ else ours
    with shared_standalone(common / "standalone", CALM_CACHE) as broker:
        yield broker


@pytest.fixture(scope="session")
def strict_standalone(tmp_path_factory):
    """A real broker with roles, no acks inside batches, and periodic checks every second.

    A client without a token is the superuser. Its tests are in the xdist group "strict", so that
    only one worker starts it.
    """
    with SecuredStandalone(
        tmp_path_factory.mktemp("strict"),
        CALM_CACHE,
        "anonymousUserRole=admin",
        "acknowledgmentAtBatchIndexLevelEnabled=false",
        "backlogQuotaCheckIntervalInSeconds=1",
        "clusterMigrationCheckDurationSeconds=1",
        "clusterMigrationAutoResourceCreation=false",
    ) as broker:
        yield broker


@pytest.fixture(scope="session")
def transactional_standalone(tmp_path_factory):
    """A real broker with a transaction coordinator, which sweeps every second.

    Its tests are in the xdist group "transactions", so that only one worker starts it.
    """
    with Standalone(tmp_path_factory.mktemp("transactional"), CALM_CACHE, *TRANSACTIONS) as broker:
        yield broker


@pytest.fixture
def events():
    return Events()
