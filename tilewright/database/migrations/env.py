"""Runs Alembic inside the caller's transaction, so that a migration is all or nothing."""

from alembic import context

from tilewright.database.tables import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION_TABLE,
    transactional_ddl=True,
)
context.run_migrations()
