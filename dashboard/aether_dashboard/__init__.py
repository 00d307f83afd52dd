"""The Streamlit dashboard, a client of the API."""
