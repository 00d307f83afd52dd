"""Load a workflow's runs into pandas, straight from Supabase.

    SUPABASE_URL=... SUPABASE_KEY=... python examples/supabase_to_pandas.py acme claims-triage

With the secret key this reads every tenant. With the publishable key, also set SUPABASE_EMAIL and
SUPABASE_PASSWORD, and it reads the tenants that this user is a member of.
"""

import argparse
import os

import pandas as pd
from supabase import create_client

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("tenant_id")
parser.add_argument("workflow_id")
workflow_filter = vars(parser.parse_args())
supabase = create_client(os.environ["SUPABASE_URL"], os.environ["SUPABASE_KEY"])
if email := os.environ.get("SUPABASE_EMAIL"):
    supabase.auth.sign_in_with_password({"email": email, "password": os.environ["SUPABASE_PASSWORD"]})

# The Data API silently truncates a response at 1,000 rows, so paginate until a page is empty.
rows: list = []
while (
    page := supabase.table("aether_observations")
    .select("run_id, started_at, status, latency_ms, cost_usd, severity")
    .match(workflow_filter)
    .gt("run_id", rows[-1]["run_id"] if rows else "")
    .order("run_id")
    .limit(1000)
    .execute()
    .data
):
    rows += page

print(f"{len(rows)} runs")
if rows:
    runs = pd.DataFrame(rows)
    runs["day"] = pd.to_datetime(runs["started_at"], format="ISO8601", utc=True).dt.date
    print(runs.groupby("day").agg(runs=("run_id", "size"), median_ms=("latency_ms", "median")))
