"""The `shuffletruffle` command."""
