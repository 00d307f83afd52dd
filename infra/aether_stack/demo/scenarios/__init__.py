"""One module for each demo workflow, with a one-line docstring and `simulate_traffic(workflow)`."""
