"""Translates other frameworks' models onto `ops`."""
