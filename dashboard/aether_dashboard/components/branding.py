"""The stylesheet, logo and favicon, shared by the Streamlit pages and the sign-in form."""

from pathlib import Path

from markupsafe import Markup

from aether_dashboard.components.markup import build_tag

STYLESHEET = build_tag("style", Markup((Path(__file__).parents[1] / "style.css").read_text("utf-8")))
LOGO = build_tag("div.brand", build_tag("i"), "Aether")
FAVICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16">'
    '<path d="M8 2a6 6 0 1 0 6 6" fill="none" stroke="#716df0" stroke-width="3.5"/></svg>'
)
