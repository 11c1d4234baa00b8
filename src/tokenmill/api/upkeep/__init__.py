"""The front's side of replacing weights and of sleep."""
