"""Policy checks before an action runs."""
