"""One module for each entry of `aether_stack.cli.main.COMMANDS`.

The module's docstring is the command's `--help` description. It defines `add_arguments(parser)`, and
`run_command(args)`, which returns the exit status.
"""
