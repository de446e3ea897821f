"""Keeps what the validation inside a model said of a trial apart from the trial's score."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("trials", sa.Column("verdict", sa.Text))
