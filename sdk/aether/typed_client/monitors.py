"""A workflow's monitors, and its scores over time."""

from typing import Unpack

from aether.client import Client
from aether.typed_client.base import (
    BaseApi,
    Paging,
    RequestBody,
    TimeArgument,
    TimeFilters,
    encode_segment,
)
from aether.wire.monitors import Monitor, MonitorPreview, ScoreTimeline
from aether.wire.response import Page
from aether.wire.workflows import TimelineGrain


class ScoreTimelineFilters(Paging, total=False):
    grain: TimelineGrain | None
    since: TimeArgument | None
    until: TimeArgument | None
    time_zone: str | None
    environment: str | None


class MonitorApi(BaseApi):
    def __init__(self, client: Client, tenant_id: str, workflow_id: str) -> None:
        super().__init__(client, f"/workflows/{encode_segment(tenant_id)}/{encode_segment(workflow_id)}")

    def list_monitors(self, **paging: Unpack[Paging]) -> Page[Monitor]:
        return self._send_request(Page[Monitor], "GET", "/monitors", paging)

    def create_monitor(self, definition: RequestBody) -> Monitor:
        return self._send_request(Monitor, "POST", "/monitors", body=definition)

    def preview_monitor(self, definition: RequestBody, **filters: Unpack[TimeFilters]) -> MonitorPreview:
        return self._send_request(MonitorPreview, "POST", "/monitors/preview", filters, body=definition)

    def get_monitor(self, monitor_id: int) -> Monitor:
        return self._send_request(Monitor, "GET", f"/monitors/{monitor_id}")

    def replace_monitor(self, monitor_id: int, definition: RequestBody) -> Monitor:
        return self._send_request(Monitor, "PUT", f"/monitors/{monitor_id}", body=definition)

    def delete_monitor(self, monitor_id: int) -> Monitor:
        return self._send_request(Monitor, "DELETE", f"/monitors/{monitor_id}")

    def list_score_timelines(self, **filters: Unpack[ScoreTimelineFilters]) -> Page[ScoreTimeline]:
        return self._send_request(Page[ScoreTimeline], "GET", "/timeline/scores", filters)
