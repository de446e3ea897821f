"""The schema. Any change to it needs a migration, and a test holds the two together."""

import sqlalchemy as sa

REVISION = "0001"
# Not Alembic's default name, which another application in the same database may be using.
VERSION_TABLE = "tilewright_version"

metadata = sa.MetaData()

models = sa.Table(
    "models",
    metadata,
    sa.Column("path", sa.Text, primary_key=True),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("options", sa.JSON, nullable=False),  # as it was last tuned
    sa.Column("tuned_at", sa.DateTime(timezone=True), nullable=False),
)

tasks = sa.Table(
    "tasks",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("definition", sa.Text, nullable=False),
)

targets = sa.Table(
    "targets",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("cpu", sa.Text, nullable=False),
    sa.Column("features", sa.Text, nullable=False),
    sa.Column("threads", sa.Integer, nullable=False),
    sa.UniqueConstraint("cpu", "features", "threads", name="one_target"),
)

trials = sa.Table(
    "trials",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),  # random, so it is the same in every copy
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

# How each model of a nightly run came out.
nights = sa.Table(
    "nights",
    metadata,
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
