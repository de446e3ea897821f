"""Stores tuning records in an SQL database, and holds its tables, queries and migrations."""
