"""Naming the convention that differs. A cause is named only if replaying it reproduces the target's tensor."""
