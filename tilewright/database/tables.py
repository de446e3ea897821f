"""Defines the schema. Any change to it needs a migration, and a test checks that they agree."""

from datetime import UTC, datetime

import sqlalchemy as sa

REVISION = "0005"
# Not Alembic's default name, which another application in the same database may be using.
VERSION_TABLE = "tilewright_version"


class Text(sa.TypeDecorator[str]):
    """Stores text with NUL and lone surrogates escaped, since a database cannot hold them."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\0", r"\x00").encode(errors="backslashreplace").decode()


# Every key is the same in every copy of a database, and sorts alike in SQLite and PostgreSQL.
Key = Text().with_variant(Text(collation="C"), "postgresql")


class Timestamp(sa.TypeDecorator[datetime]):
    """Reads a time in UTC, since SQLite keeps no zone and PostgreSQL answers in the server's."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)


metadata = sa.MetaData()

models = sa.Table(
    "models",
    metadata,
    sa.Column("path", Key, primary_key=True),
    sa.Column("digest", Text, nullable=False),
    sa.Column("options", sa.JSON, nullable=False),  # as it was last tuned
    sa.Column("tuned_at", Timestamp, nullable=False),
)

tasks = sa.Table(
    "tasks",
    metadata,
    sa.Column("key", Key, primary_key=True),
    sa.Column("name", Text, nullable=False),
    sa.Column("definition", Text, nullable=False),
    sa.Column("traits", sa.JSON(none_as_null=True)),
)

targets = sa.Table(
    "targets",
    metadata,
    sa.Column("id", Key, primary_key=True),
    sa.Column("cpu", Text, nullable=False),
    sa.Column("features", Text, nullable=False),
    sa.Column("threads", sa.Integer, nullable=False),
)

trials = sa.Table(
    "trials",
    metadata,
    sa.Column("id", Key, primary_key=True),  # random
    sa.Column("task", Key, sa.ForeignKey("tasks.key"), nullable=False),
    sa.Column("target", Key, sa.ForeignKey("targets.id"), nullable=False),
    sa.Column("rule", Text, nullable=False),
    sa.Column("rule_version", sa.Integer, nullable=False),
    sa.Column("knobs", sa.JSON, nullable=False),
    sa.Column("fingerprint", Text, nullable=False),
    sa.Column("strict", sa.Boolean, nullable=False),
    sa.Column("weight_bytes", sa.BigInteger, nullable=False),
    sa.Column("seconds", sa.Double),
    sa.Column("baseline_seconds", sa.Double),
    sa.Column("score", sa.Double),
    sa.Column("error", sa.Double),
    sa.Column("failure", Text),
    sa.Column("detail", Text),
    sa.Column("measured_at", Timestamp, nullable=False),
    sa.Column("scored_at", Timestamp, nullable=False),  # the time of the verdict, if there is one
    sa.Column("departures", sa.JSON(none_as_null=True)),
    sa.Column("verdict", sa.Text),
    # These indexes cover a tuner's first queries, so that it reads few rows as it starts.
    sa.Index("best_trials", "task", "target", "score", "rule_version", "strict"),
    sa.Index("history", "task", "target", "rule_version", "measured_at", "strict", "fingerprint"),
)

# How each model of a nightly run came out.
nights = sa.Table(
    "nights",
    metadata,
    sa.Column("id", Key, primary_key=True),
    sa.Column("name", Text, nullable=False),
    sa.Column("path", Text, nullable=False),
    sa.Column("target", Key, sa.ForeignKey("targets.id"), nullable=False),
    sa.Column("status", Text, nullable=False),
    sa.Column("ms", sa.Double),
    sa.Column("previous_ms", sa.Double),
    sa.Column("details", sa.JSON, nullable=False),
    sa.Column("measured_at", Timestamp, nullable=False),
)

# The curve of error against time for one model's weights, inputs and machine.
plans = sa.Table(
    "plans",
    metadata,
    sa.Column("id", Key, primary_key=True),  # a hash of the weights, signature and target
    sa.Column("path", Text, nullable=False),  # empty for a model that came from no file
    sa.Column("weights", Text, nullable=False),
    sa.Column("signature", Text, nullable=False),
    sa.Column("target", Key, sa.ForeignKey("targets.id"), nullable=False),
    sa.Column("curve", sa.JSON, nullable=False),
    sa.Column("tuned_at", Timestamp, nullable=False),
)

# What has been measured to find those plans, for one set of samples.
measurements = sa.Table(
    "measurements",
    metadata,
    sa.Column("id", Key, primary_key=True),  # a hash of the plan's id, the samples and the release
    sa.Column("path", Text, nullable=False),
    sa.Column("weights", Text, nullable=False),
    sa.Column("signature", Text, nullable=False),
    sa.Column("target", Key, sa.ForeignKey("targets.id"), nullable=False),
    sa.Column("figures", sa.JSON, nullable=False),
    sa.Column("tuned_at", Timestamp, nullable=False),
)

# The only tables whose rows change, and the column that tells which of two copies is the later.
REVISED_AT = {models: "tuned_at", trials: "scored_at", plans: "tuned_at", measurements: "tuned_at"}
