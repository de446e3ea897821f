"""Adds the table of what has been measured for precision plans."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    key = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.create_table(
        "measurements",
        sa.Column("id", key, primary_key=True),
        sa.Column("path", sa.Text, nullable=False),
        sa.Column("weights", sa.Text, nullable=False),
        sa.Column("signature", sa.Text, nullable=False),
        sa.Column("target", key, sa.ForeignKey("targets.id"), nullable=False),
        sa.Column("figures", sa.JSON, nullable=False),
        sa.Column("tuned_at", sa.DateTime(timezone=True), nullable=False),
    )
