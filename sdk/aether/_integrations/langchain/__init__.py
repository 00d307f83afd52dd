"""The integration of `langchain_core`, which does not need LangGraph."""
