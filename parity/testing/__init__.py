"""The pytest front, and assertions for your own tests."""
