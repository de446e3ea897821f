"""Creates the first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Key = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "models",
        sa.Column("path", Key, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("options", sa.JSON, nullable=False),
        sa.Column("tuned_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "tasks",
        sa.Column("key", Key, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("definition", sa.Text, nullable=False),
    )
    op.create_table(
        "targets",
        sa.Column("id", Key, primary_key=True),
        sa.Column("cpu", sa.Text, nullable=False),
        sa.Column("features", sa.Text, nullable=False),
        sa.Column("threads", sa.Integer, nullable=False),
    )
    op.create_table(
        "trials",
        sa.Column("id", Key, primary_key=True),
        sa.Column("task", Key, sa.ForeignKey("tasks.key"), nullable=False),
        sa.Column("target", Key, sa.ForeignKey("targets.id"), nullable=False),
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
        sa.Column("scored_at", sa.DateTime(timezone=True), nullable=False),
        sa.Index("best_trials", "task", "target", "score", "rule_version", "strict"),
        sa.Index(
            "history", "task", "target", "rule_version", "measured_at", "strict", "fingerprint"
        ),
    )
    op.create_table(
        "nights",
        sa.Column("id", Key, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("path", sa.Text, nullable=False),
        sa.Column("target", Key, sa.ForeignKey("targets.id"), nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("ms", sa.Double),
        sa.Column("previous_ms", sa.Double),
        sa.Column("details", sa.JSON, nullable=False),
        sa.Column("measured_at", sa.DateTime(timezone=True), nullable=False),
    )
