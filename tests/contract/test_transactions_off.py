import pytest

import broker_sim
import dagwatch


async def check_refusal(url):
    async with dagwatch.open_client(url) as client:
        with pytest.raises(dagwatch.UnsupportedBrokerError, match="transactionCoordinatorEnabled"):
            async with client.open_transaction():
                pass
        assert client.statistics().connected


@pytest.mark.pulsar
async def test_a_broker_without_transactions_is_refused_with_the_setting_to_change(standalone):
    await check_refusal(standalone.url)


async def test_so_is_a_simulator_without_them():
    async with broker_sim.open_simulator(transactions=False) as sim:
        await check_refusal(sim.url)
