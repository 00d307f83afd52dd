name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # Debian 12 packages Postgres 15 with pg_cron and plpgsql_check, PgBouncer and Chromium.
    # uv fetches the Python that .python-version names.
    container:
      image: node:26-bookworm
      options: --init
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v6
      - run: git config --global --add safe.directory '*' && bash .ci/run
