"""The dashboard as an ASGI app: `uvicorn aether_dashboard.app:app`, with AETHER_API_URL set."""

from typing import Any

import streamlit as st
from starlette.middleware import Middleware
from starlette.routing import Route
from streamlit.web.bootstrap import load_config_options

from aether import settings
from aether_dashboard import layout
from aether_dashboard.auth.routes import AUTH_ROUTES
from aether_dashboard.auth.security_middleware import SecurityMiddleware
from aether_dashboard.csv_export import CSV_EXPORT_PATH, export_runs
from aether_dashboard.dataset_export import DATASET_EXPORT_PATH, export_dataset
from aether_dashboard.sdk_wheel import SDK_WHEEL_PATH, download_sdk_wheel

STREAMLIT_OPTIONS: dict[str, Any] = {
    "browser.gatherUsageStats": False,
    "client.disableDataExport": True,
    "client.showErrorDetails": "none",
    "client.showErrorLinks": False,
    "client.toolbarMode": "viewer",
    "global.developmentMode": False,
    "logger.level": "warning",
    "runner.postScriptGC": False,
    "server.corsAllowedOrigins": list(filter(None, [settings.get_variable("AETHER_UI_URL")])),
    "server.enableAgentApi": False,
    "server.fileWatcherType": "none",
    "server.headless": True,
    "server.maxUploadSize": 4,
    "theme.baseFontSize": 15,
    "theme.baseRadius": "0.5rem",
    "theme.paddingTop": "0rem",
    "theme.paddingBottom": "3rem",
    "theme.showSidebarBorder": True,
    "theme.showWidgetBorder": True,
}
# (light, dark) pairs. style.css defines the same colors for the dashboard's own HTML.
THEME_COLORS = {
    "primaryColor": ("#5753d0", "#716df0"),
    "linkColor": ("#5753d0", "#a9a6ff"),
    "backgroundColor": ("#ffffff", "#121319"),
    "secondaryBackgroundColor": ("#f7f7fa", "#1a1c24"),
    "textColor": ("#1d1f2b", "#e7e8ef"),
    "borderColor": ("#e2e3ea", "#2d303d"),
}
for name, (light, dark) in THEME_COLORS.items():
    STREAMLIT_OPTIONS |= {f"theme.light.{name}": light, f"theme.dark.{name}": dark}

# Options loaded as command-line flags take precedence over every config file and environment variable.
load_config_options(STREAMLIT_OPTIONS)

app = st.App(
    layout.render_app,
    routes=[
        *AUTH_ROUTES,
        Route(CSV_EXPORT_PATH, export_runs),
        Route(DATASET_EXPORT_PATH, export_dataset),
        Route(SDK_WHEEL_PATH, download_sdk_wheel),
    ],
    middleware=[Middleware(SecurityMiddleware)],
)
