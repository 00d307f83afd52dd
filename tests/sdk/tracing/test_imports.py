"""The package's public names are imported on first use."""

import ast
import inspect

import aether
from aether import _exports
from support.sdk import run_script


def test_recording_does_not_import_httpx_pydantic_or_asyncio(endpoint):
    source = """
        import sys
        aether.init("support"); aether.log_step("plan")
        print({"httpx", "pydantic", "asyncio"} & set(sys.modules), flush=True); os._exit(0)
    """
    assert run_script(source).stdout == "set()\n"


def test_every_public_name_loads_and_is_exported_to_type_checkers():
    assert all(getattr(aether, name) for name in aether.__all__)
    imports = [
        node for node in ast.parse(inspect.getsource(_exports)).body if isinstance(node, ast.ImportFrom)
    ]
    assert {alias.name for node in imports for alias in node.names} == set(aether.__all__)
    assert "from aether._exports import *" in inspect.getsource(aether)
