from datetime import UTC, datetime, timedelta

import pytest

from support.traffic import TrafficGenerator


@pytest.fixture
def traffic(tenant):
    """Traffic that is recent enough to trigger webhooks."""
    return TrafficGenerator(
        tenant, start=datetime.now(UTC) - timedelta(minutes=5), interval=timedelta(milliseconds=100)
    )
