"""Tools for replay tests. Each appends its name to `executed` when its body runs."""

import os
import tempfile
from dataclasses import dataclass

import aether


class ExecutionLog:
    """A list of names in a file, so that it includes those that a forked child appends."""

    def __init__(self):
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def append(self, name):
        self._file.write(f"{name}\n".encode())

    def clear(self):
        self._file.seek(0)
        self._file.truncate()

    def list_names(self):
        return os.pread(self._file.fileno(), 1_000_000, 0).decode().splitlines()

    def count(self, name):
        return self.list_names().count(name)

    def __eq__(self, names):
        return self.list_names() == names

    def __repr__(self):
        return repr(self.list_names())


executed = ExecutionLog()


@dataclass
class Order:
    amount: int


@aether.tool(query=True)
def lookup(order_id, currency="EUR") -> Order | None:
    executed.append("lookup")
    return Order(500) if order_id == "o1" else None


@aether.tool(query=True)
def read_credentials():
    executed.append("read_credentials")
    return {"password": "hunter2"}


@aether.tool(query=True)
async def increment_counter():
    executed.append("increment_counter")
    return executed.count("increment_counter")


@aether.tool
def refund(amount):
    executed.append("refund")
    return {"id": "r1"}


@aether.tool
async def notify():
    executed.append("notify")


def get_statuses(calls):
    return [(call.name, call.status) for call in calls]
