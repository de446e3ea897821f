"""Translations of other frameworks' models onto `ops`."""
