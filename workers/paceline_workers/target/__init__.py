"""The target engine: schedule, draft, verify, commit."""
