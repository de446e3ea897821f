"""The schema. Any change to it needs a migration, and a test holds the two together."""

from datetime import UTC, datetime

import sqlalchemy as sa

REVISION = "0002"
# Not Alembic's default name, which another application in the same database may be using.
VERSION_TABLE = "tilewright_version"

# Every key is the same in every copy of a database, and sorts the same in either kind.
Key = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


class Moment(sa.TypeDecorator[datetime]):
    """Always read in UTC. SQLite keeps no zone, and PostgreSQL answers in the server's."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)


metadata = sa.MetaData()

models = sa.Table(
    "models",
    metadata,
    sa.Column("path", Key, primary_key=True),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("options", sa.JSON, nullable=False),  # as it was last tuned
    sa.Column("tuned_at", Moment, nullable=False),
)

tasks = sa.Table(
    "tasks",
    metadata,
    sa.Column("key", Key, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("definition", sa.Text, nullable=False),
    sa.Column("traits", sa.JSON(none_as_null=True)),
)

targets = sa.Table(
    "targets",
    metadata,
    sa.Column("id", Key, primary_key=True),
    sa.Column("cpu", sa.Text, nullable=False),
    sa.Column("features", sa.Text, nullable=False),
    sa.Column("threads", sa.Integer, nullable=False),
)

trials = sa.Table(
    "trials",
    metadata,
    sa.Column("id", Key, primary_key=True),  # random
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
    sa.Column("measured_at", Moment, nullable=False),
    sa.Column("scored_at", Moment, nullable=False),  # later than that if it was timed again
    sa.Column("departures", sa.JSON(none_as_null=True)),
    # They cover what a tuner asks as it starts, which then reads few rows.
    sa.Index("best_trials", "task", "target", "score", "rule_version", "strict"),
    sa.Index("history", "task", "target", "rule_version", "measured_at", "strict", "fingerprint"),
)

# How each model of a nightly run came out.
nights = sa.Table(
    "nights",
    metadata,
    sa.Column("id", Key, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("path", sa.Text, nullable=False),
    sa.Column("target", Key, sa.ForeignKey("targets.id"), nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("ms", sa.Double),
    sa.Column("previous_ms", sa.Double),
    sa.Column("details", sa.JSON, nullable=False),
    sa.Column("measured_at", Moment, nullable=False),
)

# The only rows that change, and the column that tells which of two copies is the later.
REVISED_AT = {models: "tuned_at", trials: "scored_at"}
