"""The `tokenmill` command. Each subcommand is a module with `add_flags` and `run`."""
