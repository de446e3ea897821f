"""Measures and draws the HTML report."""
