"""Adds task features and knob deltas for the warm start. Older rows serve only their own task."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("tasks", sa.Column("traits", sa.JSON(none_as_null=True)))
    op.add_column("trials", sa.Column("departures", sa.JSON(none_as_null=True)))
