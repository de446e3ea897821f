"""The SQL store of tuning records: tables, queries and migrations."""
