"""Validates parent links between events, and checks that their timestamps agree with the causal order."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple
from uuid import UUID

from aether.evidence._input import Observation
from aether.evidence._report import Finding, Side

RecordsByEventId = dict[UUID, list[Observation]]


class Interval(NamedTuple):
    """The earliest and latest possible time of an event, on the reference clock."""

    earliest: datetime
    latest: datetime


def get_corrected_time(record: Observation) -> datetime | None:
    if record.clock_offset_ms is None:
        return None
    return record.timestamp.astimezone(UTC) - timedelta(milliseconds=record.clock_offset_ms)


def get_time_interval(record: Observation) -> Interval | None:
    """Compute exactly and round outwards to microseconds, so that rounding never implies an order."""
    if record.clock_offset_ms is None or record.uncertainty_ms is None:
        return None
    offset_us, uncertainty_us = (
        Fraction(str(ms)) * 1000 for ms in (record.clock_offset_ms, record.uncertainty_ms)
    )
    timestamp = record.timestamp.astimezone(UTC)
    return Interval(
        timestamp + timedelta(microseconds=math.floor(-offset_us - uncertainty_us)),
        timestamp + timedelta(microseconds=math.ceil(-offset_us + uncertainty_us)),
    )


def _merge_intervals(records: list[Observation]) -> Interval | None:
    """Return the interval that covers all records of one event, since any duplicate may be the real one."""
    intervals = [known_interval for record in records if (known_interval := get_time_interval(record))]
    if len(intervals) < len(records):
        return None
    return Interval(min(item.earliest for item in intervals), max(item.latest for item in intervals))


def check_parent_links(
    side: Side, side_events: RecordsByEventId, other_side_events: RecordsByEventId
) -> Iterator[Finding]:
    """Check one side's parent links. A parent that only the other side recorded is looked up there.

    An event without a parent inherits the other side's link, so that this side's timestamps can contradict
    it.
    """
    events = other_side_events | side_events
    intervals = {event_id: _merge_intervals(records) for event_id, records in events.items()}
    parent_ids: dict[UUID, UUID] = {}
    for event_id, records in side_events.items():
        for parent_id, child in {
            record.parent_event_id: record for record in records if record.parent_event_id
        }.items():
            if link_error := _get_link_error(child, events.get(parent_id, [])):
                summary = f"{child.signal} names the parent {parent_id}, which {link_error}."
                yield Finding(kind="broken_link", side=side, event_ids=[event_id], summary=summary)
            elif parent_id != event_id:
                parent_ids.setdefault(event_id, parent_id)
    other_side_parent_ids = {
        event_id: child.parent_event_id
        for event_id, (child, *_) in other_side_events.items()
        if event_id in side_events
        and child.parent_event_id in side_events
        and not _get_link_error(side_events[event_id][0], side_events[child.parent_event_id])
    }
    links = other_side_parent_ids | parent_ids
    for event_id, parent_id in links.items():
        signal = side_events[event_id][0].signal
        if later_ancestor := _find_later_ancestor(event_id, links, intervals):
            ancestor_id, gap = later_ancestor
            summary = (
                f"{signal} happened at least {gap / timedelta(milliseconds=1):,.3f} ms before "
                f"{events[ancestor_id][0].signal}, which caused it."
            )
            yield Finding(
                kind="reversed_order", side=side, event_ids=[event_id, ancestor_id], summary=summary
            )
        elif event_id in parent_ids and not _is_strictly_before(intervals[parent_id], intervals[event_id]):
            reason = (
                "their intervals overlap"
                if intervals[parent_id] and intervals[event_id]
                else "a clock is unknown"
            )
            summary = f"The order of {signal} and its parent cannot be confirmed: {reason}."
            yield Finding(kind="uncertain_order", side=side, event_ids=[event_id, parent_id], summary=summary)


def _get_link_error(child: Observation, parents: list[Observation]) -> str | None:
    if not parents:
        return "neither side recorded"
    if not any(
        (parent.trace_id, parent.execution_id) == (child.trace_id, child.execution_id) for parent in parents
    ):
        return "belongs to another trace or execution"
    return None


def _is_strictly_before(first: Interval | None, second: Interval | None) -> bool:
    return first is not None and second is not None and first.latest < second.earliest


def _find_later_ancestor(
    event_id: UUID, parent_ids: dict[UUID, UUID], intervals: dict[UUID, Interval | None]
) -> tuple[UUID, timedelta] | None:
    """Return the nearest ancestor that is strictly later than the event, and the time gap.

    Ancestors whose order is undetermined are skipped.
    """
    event_interval, visited_ids, ancestor_id = intervals[event_id], {event_id}, parent_ids.get(event_id)
    while (
        event_interval
        and ancestor_id
        and ancestor_id not in visited_ids
        and not _is_strictly_before(ancestor_interval := intervals[ancestor_id], event_interval)
    ):
        if ancestor_interval and _is_strictly_before(event_interval, ancestor_interval):
            return ancestor_id, ancestor_interval.earliest - event_interval.latest
        visited_ids.add(ancestor_id)
        ancestor_id = parent_ids.get(ancestor_id)
    return None


def find_cycles(records: list[Observation]) -> Iterator[Finding]:
    """Find cycles in the combined links of both sides, since each side may contain part of one."""
    parents_by_event: dict[UUID, list[UUID]] = {}
    for record in records:
        if record.parent_event_id:
            parents_by_event.setdefault(record.event_id, []).append(record.parent_event_id)
    while True:
        try:
            return TopologicalSorter(parents_by_event).prepare()
        except CycleError as error:
            cycle_event_ids = error.args[1][1:]
        link_count = len(cycle_event_ids)
        summary = f"A chain of {link_count} parent link(s) returns to its start, so an event causes itself."
        yield Finding(kind="cycle", event_ids=cycle_event_ids, summary=summary)
        for event_id in cycle_event_ids:
            del parents_by_event[event_id]
