"""Plans a launch before any worker starts."""
