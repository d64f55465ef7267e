"""Posed images, and the geometry that recipes which learn from them share."""
