"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "models",
        sa.Column("path", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("options", sa.JSON, nullable=False),
        sa.Column("tuned_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "tasks",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("definition", sa.Text, nullable=False),
    )
    op.create_table(
        "targets",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("cpu", sa.Text, nullable=False),
        sa.Column("features", sa.Text, nullable=False),
        sa.Column("threads", sa.Integer, nullable=False),
        sa.UniqueConstraint("cpu", "features", "threads", name="one_target"),
    )
    op.create_table(
        "trials",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("task", sa.Text, sa.ForeignKey("tasks.key"), nullable=False),
        sa.Column("target", sa.Integer, sa.ForeignKey("targets.id"), nullable=False),
        sa.Column("rule", sa.Text, nullable=False),
        sa.Column("rule_version", sa.Integer, nullable=False),
        sa.Column("knobs", sa.JSON, nullable=False),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("strict", sa.Boolean, nullable=False),
        sa.Column("weight_bytes", sa.BigInteger, nullable=False),
        sa.Column("seconds", sa.Double),
        sa.Column("baseline_seconds", sa.Double),
        sa.Column("score", sa.Double),
        sa.Column("error", sa.Double),
        sa.Column("failure", sa.Text),
        sa.Column("detail", sa.Text),
        sa.Column("measured_at", sa.DateTime(timezone=True), nullable=False),
        sa.Index("best_trials", "task", "target", "score"),
    )
    op.create_table(
        "nights",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("path", sa.Text, nullable=False),
        sa.Column("target", sa.Integer, sa.ForeignKey("targets.id"), nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("ms", sa.Double),
        sa.Column("previous_ms", sa.Double),
        sa.Column("details", sa.JSON, nullable=False),
        sa.Column("measured_at", sa.DateTime(timezone=True), nullable=False),
    )
