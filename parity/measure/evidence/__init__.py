"""What a run saves for the report to draw."""
