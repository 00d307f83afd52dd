import pytest

from support.deployment import create_database, start_deployment
from support.judge_server import serve_judge


@pytest.fixture(scope="package")
def _judged_deployment(cluster, _template):
    with (
        serve_judge() as server,
        start_deployment(create_database(cluster, _template), **server.get_settings()) as deployment,
    ):
        yield deployment, server


@pytest.fixture
def model_api(_judged_deployment):
    """A deployment whose model endpoint is `judge`."""
    yield _judged_deployment[0]
    _judged_deployment[0].execute_sql("delete from aether.evaluators")


@pytest.fixture
def judge(_judged_deployment):
    _judged_deployment[1].reset_script()
    return _judged_deployment[1]
