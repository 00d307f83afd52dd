"""One method for each route of the API, which returns the route's response model.

Each class wraps a `Client`, and raises `ApiError` as it does.
"""

from aether.typed_client.base import iterate_items
from aether.typed_client.datasets import DatasetApi, ExperimentApi
from aether.typed_client.deployment import DeploymentApi
from aether.typed_client.evaluators import EvaluatorApi
from aether.typed_client.monitors import MonitorApi
from aether.typed_client.workflow import HistoryFilters, WorkflowApi

__all__ = [
    "DatasetApi",
    "DeploymentApi",
    "EvaluatorApi",
    "ExperimentApi",
    "HistoryFilters",
    "MonitorApi",
    "WorkflowApi",
    "iterate_items",
]
