"""The pages. Each module defines `render_page(context)`."""
