"""The Vercel project and the dashboard's container, each installed in isolation as its host would."""

import json
import os
import re
import shutil
import subprocess
import tomllib

import httpx

from support import ROOT, UV
from support.deployment import ADMIN
from support.runs import make_run
from support.supabase import find_free_port, is_serving, run_process

ENVIRONMENT_WITHOUT_VENV = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}


def test_vercel_project_installs_without_the_dashboard_and_serves_requests(api, tenant, tmp_path):
    project, port = ROOT / "infra" / "vercel", find_free_port()
    subprocess.run([UV, "venv", "-q", tmp_path], check=True, cwd=ROOT)
    install = [UV, "pip", "install", "-q", "--python", tmp_path, "-r", "pyproject.toml", "uvicorn"]
    subprocess.run(install, check=True, cwd=project)
    assert not list(tmp_path.glob("lib/*/site-packages/streamlit"))
    entrypoint = tomllib.loads((project / "pyproject.toml").read_text())["tool"]["vercel"]["entrypoint"]
    environment = {"AETHER_DATABASE_URL": api.database_url, "AETHER_ADMIN_PASSWORD": ADMIN[1]}
    url, command = f"http://127.0.0.1:{port}", [tmp_path / "bin" / "uvicorn", entrypoint, f"--port={port}"]
    with run_process(command, lambda: is_serving(url), cwd=project, env=environment):
        assert httpx.post(f"{url}/observe", json=make_run(tenant), auth=ADMIN).json()["assessed"]


def test_dockerfile_commands_start_a_dashboard_that_accepts_a_sign_in(api, tmp_path):
    directory, port = ROOT / "infra" / "dashboard", find_free_port()
    for name in re.findall(r"^!(.+)", (directory / "Dockerfile.dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    dockerfile = (directory / "Dockerfile").read_text()
    options = re.sub("--no-cache|--compile-bytecode", "", re.search(r"uv sync (.+)", dockerfile)[1]).split()
    subprocess.run([UV, "sync", "-q", *options], cwd=tmp_path, env=ENVIRONMENT_WITHOUT_VENV, check=True)
    command = json.loads(re.search(r"CMD (.+)", dockerfile)[1].replace("0.0.0.0", "127.0.0.1"))
    url, environment = (
        f"http://127.0.0.1:{port}",
        {"PORT": str(port), "AETHER_API_URL": api.url, "HOME": str(tmp_path)},
    )
    with run_process(command, lambda: is_serving(url), cwd=tmp_path, env=environment):
        form = {"username": ADMIN[0], "password": ADMIN[1]}
        response = httpx.post(f"{url}/ui/sign-in", data=form, headers={"x-forwarded-proto": "https"})
    assert response.status_code == 303
    assert "secure" in response.headers["set-cookie"].lower()
