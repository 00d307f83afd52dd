"""Serve Aether with simulated agent traffic.

It always uses the embedded database. A restart preserves the data.
"""

import argparse
import os
from operator import itemgetter

from aether.client import Client
from aether_stack import output
from aether_stack.cli.arguments import add_address_options
lazy from aether_stack.demo.seeder import DemoSeeder
lazy from aether_stack.server.admin_password import get_admin_password
lazy from aether_stack.server.http_server import run_server

# Simulated traffic must not reach a real deployment or database that the environment configures.
IGNORED_VARIABLE_PREFIXES = ("AETHER_MONITORING_", "AETHER_DATABASE_", "AETHER_UI_", "SUPABASE_")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address_options(parser)


def run_command(args: argparse.Namespace) -> int:
    for name in [name for name in os.environ if name.startswith(IGNORED_VARIABLE_PREFIXES)]:
        del os.environ[name]
    with (
        run_server(args.host, args.port) as server,
        Client(server.url, "admin", get_admin_password()) as admin_client,
    ):
        seeder = DemoSeeder(admin_client)
        descriptions = seeder.seed_workflows()
        output.print_table(
            descriptions.items(), {"simulated_workflow": itemgetter(0), "shows": itemgetter(1)}
        )
        print("\nTo send your own agent's runs here:\n")
        for name, value in seeder.get_agent_environment().items():
            print(f"export {name}={value}")
        print()
        server.print_connection_details(show_password=True)
        server.wait_until_stopped()
    return 0
