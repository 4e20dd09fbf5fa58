"""The summaries and pages of fits and plans."""
