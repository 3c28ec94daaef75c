"""Terminal and HTML views, drawn from results alone."""
