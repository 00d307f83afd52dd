import json
from http import HTTPStatus

import psycopg
import pytest

from support.deployment import serve_app
from support.release import CREDENTIALS_PATH, restore_released_database

# The dump is older on every test run, so expiry and due times are reset relative to now().
REFRESH_TIMESTAMPS_SQL = """
update aether.approvals set expires_at = now() + interval '1 hour';
update aether.sessions set expires_at = now() + interval '12 hours';
update aether.admin_devices set expires_at = now() + interval '1 year';
update aether.ledger set made_at = now(), expires_at = expires_at + (now() - made_at);
update aether.open_runs set reported_at = now();
update aether.losses set reported_at = now();
update aether.traces set due_at = now();
update aether.deliveries set next_attempt_at = now() where state = 'pending';
"""
# A migration that drops a public view fails where users have built their own on it.
CREATE_DEPENDENT_VIEWS_SQL = """
create schema reports;
do $$ declare name text; begin
    for name in select viewname from pg_views where schemaname = 'public' loop
        execute format('create view reports.%1$I as select * from public.%1$I', name);
    end loop;
end $$
"""


@pytest.fixture(scope="session")
def credentials():
    return json.loads(CREDENTIALS_PATH.read_text("utf-8"))


@pytest.fixture(scope="module")
def webhook_receiver():
    """Yields the receiver's URL, and the list of the bodies and headers that it receives."""
    requests = []

    async def receive_webhook(scope, receive, send):
        if scope["type"] == "http":
            headers = {name.decode(): value.decode() for name, value in scope["headers"]}
            requests.append(((await receive())["body"], headers))
            await send({"type": "http.response.start", "status": HTTPStatus.OK})
            await send({"type": "http.response.body"})

    with serve_app(receive_webhook) as url:
        yield url, requests


@pytest.fixture(scope="module")
def restore_database(webhook_receiver):
    """Restores the released dump into a database of `server`, and returns the database's URL."""

    def restore_dump(server, database=None):
        url = restore_released_database(server, database or server.create_database())
        with psycopg.connect(url) as connection:
            connection.execute(REFRESH_TIMESTAMPS_SQL)
            connection.execute(CREATE_DEPENDENT_VIEWS_SQL)
            connection.execute("update aether.webhooks set url = %s", [webhook_receiver[0]])
        return url

    return restore_dump
