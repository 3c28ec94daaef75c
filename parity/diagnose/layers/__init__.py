"""The layer table, and the findings that its wrong layers give."""
